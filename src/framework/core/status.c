/* The text of statuses and of the last error, and the version. */
#include "base/error.h"

/* With no default case, the compiler names any value that lacks a text. */
const char *roi_status_text(roi_status status)
{
	switch (status) {
	case ROI_OK:
		return "success";
	case ROI_FAILURE:
		return "the system refused";
	case ROI_NOT_SUPPORTED:
		return "not supported";
	case ROI_INVALID:
		return "invalid argument";
	case ROI_NO_RESOURCES:
		return "out of resources";
	case ROI_LIMIT:
		return "past the device's limit";
	case ROI_BUSY:
		return "still in use";
	case ROI_BAD_STATE:
		return "not allowed in this state";
	case ROI_NOT_FOUND:
		return "not found";
	case ROI_TIMEOUT:
		return "timed out";
	case ROI_IBMF_TIMEOUT:
		return "the fabric manager did not answer";
	case ROI_QUEUE_FULL:
		return "the work queue is full";
	case ROI_BAD_ADDRESS:
		return "bad memory address";
	case ROI_DENIED:
		return "permission denied";
	case ROI_BAD_VERSION:
		return "wrong interface version";
	case ROI_BAD_SETTING:
		return "bad setting";
	case ROI_INTERRUPTED:
		return "interrupted by a signal";
	case ROI_FORKED:
		return "the handle belongs to the parent process";
	case ROI_DEVICE_GONE:
		return "the device is gone";
	case ROI_ADDRESS_IN_USE:
		return "address in use";
	case ROI_ADDRESS_NOT_LOCAL:
		return "not a local address";
	case ROI_UNREACHABLE:
		return "unreachable";
	case ROI_REFUSED:
		return "connection refused";
	case ROI_REJECTED:
		return "rejected by the peer";
	case ROI_PROTOCOL_ERROR:
		return "the peer broke the protocol";
	case ROI_CONNECTION_LOST:
		return "connection lost";
	case ROI_CQ_OVERRUN:
		return "the completion queue overflowed";
	case ROI_CQ_SCHED_INVALID:
		return "invalid scheduling handle";
	case ROI_CQ_NO_SCHED_GROUP:
		return "no such scheduling group";
	case ROI_CQ_HID_INVALID:
		return "invalid handler id";
	}
	return "unknown status";
}

const char *roi_wc_status_text(roi_wc_status status)
{
	switch (status) {
	case ROI_WC_OK:
		return "success";
	case ROI_WC_LOCAL_LENGTH_ERR:
		return "the message is too long";
	case ROI_WC_LOCAL_OP_ERR:
		return "the operation is not possible here";
	case ROI_WC_LOCAL_PROTECTION_ERR:
		return "wrong local key, range or right";
	case ROI_WC_FLUSHED:
		return "flushed";
	case ROI_WC_BAD_RESPONSE_ERR:
		return "bad response from the peer";
	case ROI_WC_LOCAL_ACCESS_ERR:
		return "the peer's Write was refused";
	case ROI_WC_REMOTE_INVALID_ERR:
		return "the peer found the request invalid";
	case ROI_WC_REMOTE_ACCESS_ERR:
		return "wrong remote key, range or right";
	case ROI_WC_REMOTE_OP_ERR:
		return "the peer could not carry out the request";
	case ROI_WC_RETRY_EXCEEDED_ERR:
		return "the peer is gone or unreachable";
	case ROI_WC_RNR_EXCEEDED_ERR:
		return "the peer posted no receive";
	case ROI_WC_GENERAL_ERR:
		return "general error";
	case ROI_WC_MEM_MGT_OP_ERR:
		return "a bind, fast registration or invalidation failed";
	}
	return "unknown completion status";
}

const char *roi_last_error(void)
{
	return error_message();
}

const char *roi_version(void)
{
	return ROI_VERSION;
}

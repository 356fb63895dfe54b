#include "manager/etcd.h"

#include "base/error.h"
#include "base/settings.h"

#include <arpa/inet.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <resolv.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MAX_ENDPOINTS = 16, MAX_ANSWER = 4 << 20, CALL_TIMEOUT_MS = 1000 };

struct etcd {
	CURL *curl;
	char *urls[MAX_ENDPOINTS];
	size_t count, current;
	char *answer;
	size_t answer_length;
};

static bool is_loopback(const char *host)
{
	struct in_addr address;

	return !strcasecmp(host, "localhost") || !strcmp(host, "[::1]") ||
	       (inet_pton(AF_INET, host, &address) == 1 &&
		ntohl(address.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET);
}

static roi_status check_url(const char *text)
{
	bool is_clear = !strncasecmp(text, "http://", 7);
	roi_status status = ROI_OK;
	CURLU *url = curl_url();
	char *host = NULL;

	if ((!is_clear && strncasecmp(text, "https://", 8) != 0) || !url ||
	    curl_url_set(url, CURLUPART_URL, text, 0) || curl_url_get(url, CURLUPART_HOST, &host, 0))
		status = fail(ROI_INVALID, "--etcd takes URLs such as http://HOST:2379, not \"%s\"",
			      text);
	else if (is_clear && settings_want_tls() && !is_loopback(host))
		status = fail(
			ROI_INVALID,
			"under TLS nothing leaves the host in the clear, so reach etcd at %s by https",
			host);
	curl_free(host);
	curl_url_cleanup(url);
	return status;
}

static roi_status add_endpoint(struct etcd *etcd, const char *text, size_t length)
{
	if (etcd->count == MAX_ENDPOINTS)
		return fail(ROI_INVALID, "--etcd takes at most %d URLs", MAX_ENDPOINTS);
	while (length && text[length - 1] == '/')
		length--;

	char *url = strndup(text, length);

	if (!url)
		return fail(ROI_NO_RESOURCES, "out of memory");
	etcd->urls[etcd->count++] = url;
	return check_url(url);
}

static size_t take_answer(char *bytes, size_t size, size_t count, void *user)
{
	struct etcd *etcd = user;
	size_t length = etcd->answer_length + size * count;
	char *longer = length <= MAX_ANSWER ? realloc(etcd->answer, length + 1) : NULL;

	if (!longer)
		return 0;
	memcpy(longer + etcd->answer_length, bytes, size * count);
	etcd->answer = longer;
	etcd->answer_length = length;
	return size * count;
}

static roi_status set_up(struct etcd *etcd, const char *urls)
{
	if (curl_global_init(CURL_GLOBAL_DEFAULT) || !(etcd->curl = curl_easy_init()))
		return fail(ROI_FAILURE, "cannot start libcurl");
	curl_easy_setopt(etcd->curl, CURLOPT_NOSIGNAL, 1L);
	/* A proxy for the web is not meant for the cluster. */
	curl_easy_setopt(etcd->curl, CURLOPT_PROXY, "");
	curl_easy_setopt(etcd->curl, CURLOPT_TIMEOUT_MS, (long)CALL_TIMEOUT_MS);
	curl_easy_setopt(etcd->curl, CURLOPT_WRITEFUNCTION, take_answer);
	curl_easy_setopt(etcd->curl, CURLOPT_WRITEDATA, etcd);
	for (;; urls++) {
		size_t length = strcspn(urls, ",");
		roi_status status = add_endpoint(etcd, urls, length);

		urls += length;
		if (status || !*urls)
			return status;
	}
}

roi_status etcd_open(const char *urls, struct etcd **etcd)
{
	struct etcd *opened = calloc(1, sizeof *opened);

	if (!opened)
		return fail(ROI_NO_RESOURCES, "out of memory");

	roi_status status = set_up(opened, urls);

	if (status)
		etcd_close(opened);
	else
		*etcd = opened;
	return status;
}

void etcd_close(struct etcd *etcd)
{
	for (size_t i = 0; i < etcd->count; i++)
		free(etcd->urls[i]);
	curl_easy_cleanup(etcd->curl);
	free(etcd->answer);
	free(etcd);
}

/* A streaming method nests its error, and etcd 3.6 gives only a message. */
static const char *error_in(const json_t *answer)
{
	const json_t *error = json_object_get(answer, "error");

	if (json_is_string(error))
		return json_string_value(error);
	return json_string_value(json_object_get(error ? error : answer, "message"));
}

static json_t *read_answer(struct etcd *etcd, const char *endpoint)
{
	json_t *answer = json_loadb(etcd->answer, etcd->answer_length, JSON_DISABLE_EOF_CHECK, NULL);
	const json_t *result = json_object_get(answer, "result");
	long code = 0;

	curl_easy_getinfo(etcd->curl, CURLINFO_RESPONSE_CODE, &code);
	if (code == 200 && json_object_get(result ? result : answer, "header"))
		return answer;
	if (error_in(answer))
		fail(ROI_FAILURE, "etcd at %s says: %s", endpoint, error_in(answer));
	else
		fail(ROI_PROTOCOL_ERROR,
		     "%s does not answer as etcd 3.4 or later does (HTTP status %ld)", endpoint, code);
	json_decref(answer);
	return NULL;
}

static json_t *post(struct etcd *etcd, const char *method, const char *body)
{
	const char *endpoint = etcd->urls[etcd->current];
	char *url;

	if (asprintf(&url, "%s/v3/%s", endpoint, method) < 0) {
		fail(ROI_NO_RESOURCES, "out of memory");
		return NULL;
	}
	curl_easy_setopt(etcd->curl, CURLOPT_URL, url);
	curl_easy_setopt(etcd->curl, CURLOPT_POSTFIELDS, body);
	free(url);
	etcd->answer_length = 0;

	CURLcode result = curl_easy_perform(etcd->curl);

	if (result == CURLE_OK)
		return read_answer(etcd, endpoint);
	fail(ROI_UNREACHABLE, "cannot reach etcd at %s: %s", endpoint, curl_easy_strerror(result));
	return NULL;
}

json_t *etcd_call(struct etcd *etcd, const char *method, json_t *request)
{
	char *body = json_dumps(request, JSON_COMPACT);
	json_t *answer = NULL;

	json_decref(request);
	if (!body)
		fail(ROI_NO_RESOURCES, "out of memory");
	for (size_t tries = 0; body && tries < etcd->count && !(answer = post(etcd, method, body));
	     tries++)
		etcd->current = (etcd->current + 1) % etcd->count;
	free(body);
	return answer;
}

json_t *etcd_bytes(const char *bytes, size_t length)
{
	size_t size = length / 3 * 4 + 5;
	char *text = malloc(size);
	json_t *string = NULL;

	if (text && b64_ntop((const unsigned char *)bytes, length, text, size) >= 0)
		string = json_string(text);
	free(text);
	return string;
}

json_t *etcd_text(const char *text)
{
	return etcd_bytes(text, strlen(text));
}

json_t *etcd_number(int64_t number)
{
	return json_sprintf("%" PRId64, number);
}

int64_t etcd_number_at(const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text ? strtoll(text, NULL, 10) : 0;
}

char *etcd_bytes_at(const json_t *object, const char *key, size_t *length)
{
	const json_t *string = json_object_get(object, key);
	const char *text = json_is_string(string) ? json_string_value(string) : "";
	size_t size = strlen(text) + 1;
	char *bytes = malloc(size);
	int decoded = bytes ? b64_pton(text, (unsigned char *)bytes, size) : -1;

	if (decoded < 0) {
		free(bytes);
		fail(ROI_PROTOCOL_ERROR, "cannot decode a value from etcd");
		return NULL;
	}
	*length = (size_t)decoded;
	return bytes;
}

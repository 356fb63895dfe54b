/* Usage: iscsi_copy URL read|write FILE. Copies the start of a disk to a file, or from one. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <iscsi/iscsi.h>
#include <iscsi/scsi-lowlevel.h>

#define MUST(condition)        \
	((condition) ? (void)0 \
		     : (fprintf(stderr, "%s: %s\n", #condition, iscsi_get_error(iscsi)), exit(1)))

enum { BLOCK = 512, PIECE = 64 * 1024, PIECES = 16 };

static struct iscsi_context *iscsi;

static void copy_piece(int lun, uint32_t block, FILE *file, int writes)
{
	static unsigned char bytes[PIECE];
	struct scsi_iovec piece = {bytes, PIECE};

	MUST(!writes || fread(bytes, PIECE, 1, file) == 1);

	struct scsi_task *task = (writes ? iscsi_write10_iov_sync(iscsi, lun, block, NULL, PIECE, BLOCK,
								  0, 0, 0, 0, 0, &piece, 1)
					 : iscsi_read10_iov_sync(iscsi, lun, block, PIECE, BLOCK, 0, 0,
								 0, 0, 0, &piece, 1));

	MUST(task && task->status == SCSI_STATUS_GOOD);
	MUST(writes || fwrite(bytes, PIECE, 1, file) == 1);
	scsi_free_scsi_task(task);
}

int main(int argc, char **argv)
{
	iscsi = iscsi_create_context("iqn.2001-04.com.example:client");
	MUST(argc == 4);

	int writes = strcmp(argv[2], "write") == 0;
	struct iscsi_url *url = iscsi_parse_full_url(iscsi, argv[1]);
	FILE *file = fopen(argv[3], writes ? "r" : "w");

	MUST(url && file && !iscsi_set_session_type(iscsi, ISCSI_SESSION_NORMAL));
	MUST(!iscsi_full_connect_sync(iscsi, url->portal, url->lun));
	for (uint32_t i = 0; i < PIECES; i++)
		copy_piece(url->lun, i * (PIECE / BLOCK), file, writes);
	MUST(!fclose(file) && !iscsi_logout_sync(iscsi));
	return 0;
}

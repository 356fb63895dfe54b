/* Settings. Each is one row of the table in settings.c, and comes from the variable ROI_SOME_NAME. */
#ifndef ROI_BASE_SETTINGS_H
#define ROI_BASE_SETTINGS_H

#include <roi/status.h>

enum link_choice { LINK_AUTO, LINK_TCP, LINK_SHM };
enum profile { PROFILE_ROCE, PROFILE_IWARP };
enum tristate { TRISTATE_AUTO, TRISTATE_ON, TRISTATE_OFF };

struct port_range {
	uint16_t first, last; /* both 0: any port that the kernel offers */
};

struct settings {
	enum link_choice link;
	enum profile profile;
	enum tristate crc;
	bool markers;	       /* ask standard peers for MPA markers; default off */
	bool direct_copy;      /* on the shm link, copy across processes where allowed; default on */
	uint32_t mpa_revision; /* the highest to offer; default 2 */
	int32_t port_offset;
	struct port_range port_range;
	const char *interface;	       /* names with commas between; "" is all */
	uint32_t log;		       /* enum log_level */
	uint32_t vectors;	       /* default 0: one for each CPU, at most 16 */
	uint32_t connect_timeout_ms;   /* to make a connection; default 30000 */
	uint32_t handshake_timeout_ms; /* for an incoming peer to send its request; default 5000 */
	uint32_t max_handshakes;       /* incoming ones in progress, per listener; default 1024 */
	uint32_t peer_timeout_ms;      /* until a silent host counts as dead; default 10000 */
	uint32_t receive_timeout_ms;   /* a standard peer's Send waits for a receive; default 5000 */
	uint32_t multicast_rate;       /* megabits a second that a process may send; default 1000 */
};

/* Reads the environment on the first call. ROI_BAD_SETTING, with a message (base/error.h), for a bad
 * value or an unknown name. */
roi_status settings_load(void);

/* Loads them if need be. A bad value stands at its default. */
const struct settings *settings(void);

#endif

/* Living in a program that was built with ThreadSanitizer, when roi was not.
 *
 * The sanitizer would see roi's calls to libc and not the locks around them, and report races that
 * are not there. So it is shown none of roi's accesses, as it sees none of an adapter's. It is told
 * instead that what a thread did before it asked for something comes before any later completion or
 * event. This is done by rebinding, so other programs' data paths pay nothing. */
#pragma once

struct library;

/* For every library, before it runs. It changes only roi's own, and those that work for roi. */
void thread_sanitizer_adopt(const struct library *library);

/* For requests and results that do not pass through libroi's queues. */
void thread_sanitizer_note_request(void);
void thread_sanitizer_note_result(void);

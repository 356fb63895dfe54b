/* A process ends with its last thread. Ours never end, and they block every signal, so one more
 * watches for the program's to be gone. Only libroi may use this. */
#pragma once

/* The library may have threads in this process from now on. */
void last_thread_follow(void);

/* How many threads the program has, or -1 if that cannot be told. Safe in a signal handler. */
long program_threads(void);

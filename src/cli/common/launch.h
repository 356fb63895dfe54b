/* Starting a program with the verbs face preloaded. Both calls return an exit status. */
#pragma once

#define PRELOAD_NAME "libroi-verbs.so"

/* Sets the variables that give child processes the device, and readies the settings' files. */
int launch_prepare(void);

/* Becomes the program. It returns only if that fails, and has then said why. */
int launch(char **command);

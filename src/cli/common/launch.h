/* Starting a program with the verbs face preloaded. The calls return an exit status. */
#pragma once

#define PRELOAD_NAME "libroi-verbs.so"

/* Sets the variables that give child processes the device, and readies the settings' files. */
int launch_prepare(void);

/* The part of that which LD_PRELOAD needs. */
int launch_arrange_preloads(void);

/* Becomes the program. It returns only if that fails, and has then said why. */
int launch(char **command);

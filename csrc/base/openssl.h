/* Keeps our threads out of OpenSSL while the process forks, and once it exits: OpenSSL's exit
 * handler frees what its calls need. */
#pragma once

#include <stdbool.h>

/* Call it after OpenSSL's first use, as exit handlers run last to first. */
void openssl_watch_process(void);

/* Calls go between these two, which do not nest. The first returns false if the process is exiting.
 */
bool openssl_enter(void);
void openssl_leave(void);

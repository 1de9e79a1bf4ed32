/* A double of libibverbs, built against the real header. Its devices are those of the sysfs tree
 * $VERBS_DOUBLE_SYSFS, and files in each one's folder `double` set its limits and its faults: see
 * __init__.py. Queue pairs talk over unix sockets, one request at a time, and a thread at the
 * target plays its NIC. So it works between processes, though not while the target is frozen. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>

/* Guards memory regions and the state of queue pairs, and is held over every copy. */
extern pthread_mutex_t lock;

/* A knob's number; `preset` if there is no such file. */
long knob(const struct ibv_context *context, const char *name, long preset);
/* A knob that is named after a GID. */
long gid_knob(const struct ibv_context *context, const char *prefix, const union ibv_gid *gid);
/* Sets errno, and returns it, if the knob fail_<call> says that the call fails. */
int failing(const struct ibv_context *context, const char *call);
/* Waits for as many milliseconds as the knob says, or until it is put back, and logs `word`. */
void linger(const struct ibv_context *context, const char *name, const char *word);
/* Takes as long as the knob firmware_ms says, and logs it if that is over a second. A NIC's
 * firmware runs one command at a time. */
void run_firmware(const struct ibv_context *context);
/* Whether the device has been reset since it was opened, which voids all that was made on it. */
bool is_void(const struct ibv_context *context);
/* Adds a line to the device's log: a word, then name=number pairs. */
void note(const struct ibv_context *context, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* A number in the port's folder of sysfs, such as "rate" or "pkeys/0"; `preset` if there is none.
 */
long port_number(const struct ibv_context *context, int port, const char *name, long preset);
void read_gid(const struct ibv_context *context, int port, int index, union ibv_gid *gid);

/* Under the lock: where the CPU finds these registered bytes, or NULL if the NIC must refuse. */
char *resolve(const struct ibv_pd *pd, uint32_t key, uint64_t address, uint64_t length, int access);
/* Under the lock. */
bool is_on_gpu(uint32_t rkey);

extern const struct ibv_context_ops data_path;

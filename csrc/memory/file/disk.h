/* The threads that wait for an engine's files, so that no worker does. Each takes some calls of the
 * next job. With io_uring it has them all under way at once, and without, one at a time. */
#pragma once

#include "base/json.h"
#include "base/log.h"
#include "base/settings.h"
#include "memory/file/job.h"

/* It holds nothing until a file is registered. */
struct disk;

struct disk *disk_open(const struct settings *settings, struct log *log); /* NULL: no memory */
/* Once no job is left. Accepts NULL. */
void disk_close(struct disk *disk);

/* Before a file is used: chooses between io_uring and plain calls, and starts the first thread. */
pyxfer_status disk_prepare(struct disk *disk, struct error *error);

/* Both are quick, and are called with no lock held. disk_cancel() drops the calls that have not
 * begun, and may be called until the owner reuses or frees the job. */
void disk_start(struct disk *disk, struct disk_job *job);
void disk_cancel(struct disk *disk, struct disk_job *job);

/* Writes the member "files" of an engine's report. */
void disk_report(struct disk *disk, struct json *json);

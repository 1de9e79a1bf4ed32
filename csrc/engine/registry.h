/* Registering and unregistering memory. */
#pragma once

#include "engine/engine.h"

void registry_start(struct pyxfer_engine *engine); /* once it has its devices */
pyxfer_status registry_add(struct pyxfer_engine *engine, void *address, uint64_t length,
                           const char *name, uint32_t access, uint64_t *key, struct error *error);
pyxfer_status registry_add_file(struct pyxfer_engine *engine, const pyxfer_file *file,
                                const char *name, uint32_t access, uint64_t *key,
                                struct error *error);
pyxfer_status registry_remove(struct pyxfer_engine *engine, uint64_t key, struct error *error);
void registry_clear(struct pyxfer_engine *engine); /* once nothing runs any more */

/* What the engine has chosen and done, as JSON. */
#pragma once

#include "core/engine.h"

/* Unlocked. */
pyxfer_status report_engine(struct pyxfer_engine *engine, struct json *json, struct error *error);
/* Needs no engine. */
void report_host(const struct settings *settings, struct json *json);

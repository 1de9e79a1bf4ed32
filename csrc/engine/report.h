/* What the engine has chosen and done. */
#pragma once

#include "engine/engine.h"

pyxfer_counters report_counters(struct pyxfer_engine *engine);
pyxfer_status report_engine(struct pyxfer_engine *engine, struct json *json, struct error *error);
/* Needs no engine. */
void report_host(const struct settings *settings, struct json *json);

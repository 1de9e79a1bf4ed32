/* Where the engine listens, and letting callers in. */
#pragma once

#include "core/engine.h"

/* Unlocked. Opening also settles the engine's address. */
pyxfer_status listeners_open(struct pyxfer_engine *engine, struct error *error);
void listeners_close(struct pyxfer_engine *engine);
void listener_attend(struct pyxfer_engine *engine, struct listener *listener);

/* Watches again those that were paused after a failure. */
void listeners_resume(struct pyxfer_engine *engine);

# Sanitized builds of the library, and the programs that test it. run.py calls this from the root.
OUT := build/proof
SOURCES := $(shell find csrc -name '*.c')
VERSION := $(shell sed -n "s/^  version: '\(.*\)',/\1/p" meson.build)
CFLAGS := -std=c11 -O1 -g -fPIC -fno-omit-frame-pointer -pthread -Wall \
	-D_GNU_SOURCE -DPYXFER_VERSION='"$(VERSION)"' -Icsrc -Iinclude

CC_address := clang -fsanitize=address,undefined -fno-sanitize-recover=all
SHARE_address := -shared-libsan
# Only gcc's TSan can be preloaded into Python.
CC_thread := gcc -fsanitize=thread
# One set of objects serves the fuzzers too, which saves a third build.
COVER_address := -fsanitize=fuzzer-no-link

# A program stands in for each function that it names as __wrap_NAME or as FAILS(NAME, ...).
WRAPS := sed -nE 's/^(FAILS\(|[a-z][a-z_ *]*__wrap_)([a-z][a-z0-9_]*).*/-Wl,--wrap=\2/p'

.SECONDARY:

define flavour
$(OUT)/$1/%.o: %.c
	@mkdir -p $$(@D)
	$(CC_$1) $(CFLAGS) $(COVER_$1) -MMD -c $$< -o $$@

$(OUT)/$1/libpyxfer.a: $(SOURCES:%.c=$(OUT)/$1/%.o)
	rm -f $$@ && ar rc $$@ $$^

$(OUT)/$1/libpyxfer.so.1: $(SOURCES:%.c=$(OUT)/$1/%.o)
	$(CC_$1) -shared $(SHARE_$1) -Wl,--version-script=csrc/api/pyxfer.map $$^ -o $$@

$(OUT)/$1/%: tests/proof/%.c $(wildcard tests/proof/*.h) $(OUT)/$1/libpyxfer.a
	$(CC_$1) $(CFLAGS) $$(if $$(filter fuzz_%,$$*),-fsanitize=fuzzer) \
		$$(shell $$(WRAPS) $$(filter %.c,$$^)) $$(filter %.c,$$^) $$(filter %.a,$$^) -o $$@

-include $(SOURCES:%.c=$(OUT)/$1/%.d)
endef

$(eval $(call flavour,address))
$(eval $(call flavour,thread))

$(OUT)/address/failures: tests/proof/injection.c
$(OUT)/address/fuzz_wire: tests/proof/simulation.c

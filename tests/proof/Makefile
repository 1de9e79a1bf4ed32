# Sanitized builds of the library, and the programs that test it. run.py calls this from the root.
OUT := build/proof
SOURCES := $(shell find csrc -name '*.c')
VERSION := $(shell sed -n "s/^  version: '\(.*\)',/\1/p" meson.build)
CFLAGS := -std=c11 -O1 -g -fPIC -fno-omit-frame-pointer -pthread -Wall -Wextra -Werror \
	-D_GNU_SOURCE -DPYXFER_VERSION='"$(VERSION)"' -Icsrc -Iinclude

SANITIZE_address := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZE_thread := -fsanitize=thread
# One set of objects serves the fuzzers too, which saves a third build.
COVER_address := -fsanitize=fuzzer-no-link

# A program stands in for each function that it names as __wrap_NAME or as FAILS(NAME, ...).
WRAPS := sed -nE 's/^(FAILS\(|[a-z][a-z_ *]*__wrap_)([a-z][a-z0-9_]*).*/-Wl,--wrap=\2/p'

.SECONDARY:

define flavour
$(OUT)/$1/%.o: %.c
	@mkdir -p $$(@D)
	clang $(CFLAGS) $(SANITIZE_$1) $(COVER_$1) -MMD -c $$< -o $$@

$(OUT)/$1/libpyxfer.a: $(SOURCES:%.c=$(OUT)/$1/%.o)
	rm -f $$@ && ar rc $$@ $$^

$(OUT)/$1/libpyxfer.so.1: $(SOURCES:%.c=$(OUT)/$1/%.o)
	clang -shared -shared-libsan $(SANITIZE_$1) -Wl,--version-script=csrc/api/pyxfer.map $$^ -o $$@

$(OUT)/$1/%: tests/proof/%.c $(wildcard tests/proof/*.h) $(OUT)/$1/libpyxfer.a
	clang $(CFLAGS) $(SANITIZE_$1) $$(if $$(filter fuzz_%,$$*),-fsanitize=fuzzer) \
		$$(shell $$(WRAPS) $$(filter %.c,$$^)) $$(filter %.c,$$^) $$(filter %.a,$$^) -o $$@

-include $(SOURCES:%.c=$(OUT)/$1/%.d)
endef

$(eval $(call flavour,address))
$(eval $(call flavour,thread))

$(OUT)/address/failures: tests/proof/injection.c
$(OUT)/address/fuzz_wire: tests/proof/simulation.c

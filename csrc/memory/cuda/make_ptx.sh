#!/bin/sh
# Compiles kernel.cu into kernel_ptx.h, which is checked in so that a build needs no CUDA toolkit.
set -eu
cd "$(dirname "$0")"
ptx=$(mktemp)
trap 'rm -f "$ptx"' EXIT
nvcc --ptx --gpu-architecture=compute_75 --output-file "$ptx" kernel.cu
{
    echo "/* Made by make_ptx.sh. SHA-256 of kernel.cu and move.h:"
    echo " * $(cat kernel.cu move.h | sha256sum | cut -d ' ' -f 1) */"
    echo "// clang-format off"
    echo "static const char kernel_ptx[] ="
    # nvcc marks its output with its own version, which older drivers refuse. The kernel uses
    # nothing newer than ISA 7.0 and Volta.
    sed -E -e 's,//.*,,' -e 's/[[:space:]]+/ /g' -e 's/^ | $//g' -e '/^$/d' \
        -e 's/^\.version .*/.version 7.0/' -e 's/^\.target .*/.target sm_70/' \
        -e 's/"/\\"/g' -e 's/.*/"&\\n"/' "$ptx"
    echo ";"
} >kernel_ptx.h

#!/bin/sh
# Installs what the Vulkan tests need from conda-forge into the folder given: lavapipe (a software
# driver), the loader, the validation layers, spirv-tools, the two registries, and the JSON parser
# of the example in C.
# Where that is not possible the tests use the system's, so this script only reports and succeeds.
set -u

case $1 in
    /*) prefix=$1 ;;
    *) prefix=$PWD/$1 ;;
esac
packages="mesa-lavapipe libvulkan-loader libvulkan-headers vulkan-validation-layers
    spirv-tools spirv-headers jansson"

installed() {
    for package in $packages; do
        ls "$prefix/conda-meta/$package"-[0-9]*.json >/dev/null 2>&1 || return 1
    done
}

installed && exit 0

for installer in micromamba mamba conda; do
    command -v "$installer" >/dev/null || continue
    echo "Installing lavapipe, the validation layers and spirv-tools into $1 with $installer"
    # An interrupted installation is completed in place.
    if [ -d "$prefix/conda-meta" ]; then verb=install; else verb=create; fi
    # shellcheck disable=SC2086
    "$installer" "$verb" --quiet --yes --prefix "$prefix" \
        --override-channels --channel conda-forge $packages && installed && exit 0
    echo "$installer could not install them."
done

echo "The Vulkan test tools need micromamba, mamba or conda; using the system's instead."
echo "  Without a Vulkan 1.3 driver, tests on the vulkan device are skipped (in CI they fail)."
echo "  Without the Khronos validation layer, they run unvalidated."
command -v spirv-val >/dev/null ||
    echo "  spirv-tools is missing, so tests that assemble or validate SPIR-V are skipped."
exit 0

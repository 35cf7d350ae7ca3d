#!/bin/sh
# Installs into a folder an aarch64 Python with Cubelet's dependencies, for qemu-user to run.
#
#     sh tools/install_aarch64.sh FOLDER PYTHON     # then FOLDER/bin/python is that Python
#
# It unpacks Debian's arm64 packages, so it needs apt but not root, and changes nothing outside
# the folder. PYTHON is the host's, and must have pip. Status 3 says that a program is missing.
set -eu

for program in qemu-aarch64 apt-get dpkg-deb; do
    command -v $program > /dev/null || {
        echo "skipped: aarch64 needs $program, as on Debian with the package qemu-user" >&2
        exit 3
    }
done
mkdir -p "$1"
prefix=$(cd "$1" && pwd)
project=$(cd "$(dirname "$0")/.." && pwd)
[ "$prefix/bin/python" -nt "$project/pyproject.toml" ] && exit

apt() {
    apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1 \
        -o APT::Sandbox::User="$(id -un)" -o Dir::State="$prefix/apt" -o Dir::Cache="$prefix/apt" \
        -o Dir::State::status="$prefix/apt/status" "$@"
}
rm -rf "$prefix/root" "$prefix/bin"
mkdir -p "$prefix/apt/lists/partial" "$prefix/apt/archives/partial" "$prefix/root" "$prefix/bin"
: > "$prefix/apt/status"
apt update
apt install --yes --download-only --no-install-recommends python3 libstdc++6
for package in "$prefix"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$prefix/root"; done
rm -r "$prefix/apt"
# Later releases keep the loader under /usr, and leave this link to another package.
[ -e "$prefix/root/lib" ] || ln -s usr/lib "$prefix/root/lib"

version=$(readlink "$prefix/root/usr/bin/python3" | sed s/python//)
requirements=$("$2" -c 'import sys, tomllib
print(*tomllib.load(open(sys.argv[1], "rb"))["project"]["dependencies"])' "$project/pyproject.toml")
site="$prefix/root/usr/lib/python3/dist-packages"
# shellcheck disable=SC2086
"$2" -m pip install --quiet --no-warn-conflicts --target "$site" --only-binary :all: --python-version "$version" \
    --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
    --platform manylinux2014_aarch64 $requirements pytest mpmath
echo "$project/src" > "$site/cubelet.pth"

# With itself as argv[0], the script is `sys.executable`, so child processes are emulated too.
cat > "$prefix/bin/python" << END
#!/bin/sh
export PYTHONHOME="$prefix/root/usr"
exec qemu-aarch64 -L "$prefix/root" -0 "$prefix/bin/python" "$prefix/root/usr/bin/python3" "\$@"
END
chmod +x "$prefix/bin/python"

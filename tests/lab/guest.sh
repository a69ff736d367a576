# shellcheck shell=bash disable=SC2154
# Guests named node1 to node9. Each boots the distribution's kernel, which has krbd, on this machine's root
# filesystem, read-only under an overlay. /lab is shared with the host; /var/lib/nomad survives a power cut.

guest_address() { echo "192.0.2.1${1#node}"; }

download_kernel() {
    local packages meta=linux-image-amd64
    if grep -qi ubuntu /etc/os-release; then meta=linux-image-generic; fi
    apt-get update -qq
    packages=$(apt-cache depends "$meta" | awk '$1 == "Depends:" && $2 ~ /^linux-(image|modules)/ { print $2 }')
    # Ubuntu keeps the modules in a package that the image depends on.
    packages+=" $(xargs apt-cache depends <<<"$packages" | awk '$1 == "Depends:" && $2 ~ /^linux-modules/ { print $2 }')"
    xargs apt-get download -qq -o APT::Sandbox::User=root <<<"$packages"
}

# unpack_packages DOWNLOADER: leaves the files of the packages that it fetches in $cache/unpacking.
unpack_packages() {
    local package
    rm -rf "$cache/unpacking"
    mkdir -p "$cache/unpacking"
    (
        cd "$cache/unpacking" || exit
        "$@"
        for package in *.deb; do dpkg-deb --extract "$package" .; done
        rm ./*.deb
    )
}

# unpack_kernel DIRECTORY DOWNLOADER
unpack_kernel() {
    unpack_packages "$2"
    [[ -d $cache/unpacking/lib ]] || ln -s usr/lib "$cache/unpacking/lib"
    # Newer packages keep the kernel beside its modules.
    [[ -d $cache/unpacking/boot ]] || install -D "$cache"/unpacking/lib/modules/*/vmlinuz "$cache/unpacking/boot/vmlinuz-0"
    depmod --basedir "$cache/unpacking" "$(ls "$cache/unpacking/lib/modules")"
    mv "$cache/unpacking" "$1"
}

prepare_guest_image() {
    if [[ $(uname -m) != x86_64 ]]; then
        echo "The lab's guests run this machine's programs on an x86-64 kernel, so it needs an x86-64 machine." >&2
        return 1
    fi
    local kernel=$cache/kernel downloader=download_kernel
    # Only a new kernel takes such a key.
    if grep -qsx aes256k "$LAB_DIR/key-type"; then kernel=$cache/forky-kernel downloader=download_forky_kernel; fi
    [[ -d $kernel ]] || unpack_kernel "$kernel" "$downloader"
    ln -s "$kernel" "$LAB_DIR/kernel"
    [[ -d $cache/iscsi ]] || unpack_iscsi
    local tree module order
    tree=$(mktemp -d)
    mkdir "$tree"/{bin,modules}
    cp /bin/busybox "$tree/bin/"
    install "$scripts/guest-init.sh" "$tree/init"
    modprobe --dirname "$kernel" --set-version "$(ls "$kernel/lib/modules")" --show-depends --all \
        virtio_pci virtio_net virtio_blk virtio_rng 9pnet_virtio 9p overlay |
        awk '$1 == "insmod" && !seen[$2]++ { print 100 + NR, $2 }' |
        while read -r order module; do zstd -qdcf "$module" >"$tree/modules/$order.ko"; done
    (cd "$tree" && find . | cpio --quiet -o -H newc) >"$LAB_DIR/initrd"
    rm -r "$tree"
}

guest_start() {
    local number=${1#node} disk=$LAB_DIR/$1.disk
    if [[ ! -e $disk ]]; then
        mkfs.ext4 -q "$disk" 2G >/dev/null
        ip tuntap add "$1" mode tap
        ip link set "$1" master lab0 up
        echo "${LAB_ACCEL:-tcg}" >"$LAB_DIR/accel"
    fi
    # Emulated CPUs spin while they wait for each other, and QEMU 7.2 can crash at boot with two. With fixed
    # addresses, a program's translated code serves its next run too.
    local timing='mitigations=off norandmaps tsc=reliable init_on_alloc=0'
    # On a busy host, a guest that measures its clock's rate can be wrong severalfold. The rate is half the BogoMIPS.
    timing+=" tsc_early_khz=$(awk '$1 == "bogomips" { printf "%d", $3 * 500; exit }' /proc/cpuinfo)"
    start "$1" qemu-system-x86_64 -accel "$(<"$LAB_DIR/accel")" -smp 1 -m 2048 -nodefaults -display none -no-reboot \
        -serial stdio -uuid "00000000-0000-4000-8000-00000000000$number" -device virtio-rng-pci \
        -kernel "$LAB_DIR"/kernel/boot/vmlinuz-* -initrd "$LAB_DIR/initrd" \
        -append "console=ttyS0 quiet panic=-1 $timing NAME=$1 ADDRESS=$(guest_address "$1") KERNEL=$(realpath "$LAB_DIR/kernel")" \
        -virtfs local,path=/,mount_tag=root,security_model=none,readonly=on,multidevs=remap \
        -virtfs "local,path=$cache/iscsi,mount_tag=iscsi,security_model=none,readonly=on" \
        -virtfs "local,path=$LAB_DIR/share,mount_tag=lab,security_model=none" \
        -drive "file=$disk,format=raw,if=virtio,cache=unsafe" \
        -netdev "tap,id=lab,ifname=$1,script=no,downscript=no" \
        -device "virtio-net-pci,netdev=lab,mac=52:54:00:00:00:1$number,romfile="
}

guest_has_died() { gone "$(<"$LAB_DIR/$1.pid")"; }
guest_has_settled() { guest_has_died "$1" || socat /dev/null "TCP:$(guest_address "$1"):7000,connect-timeout=2"; }

guest_wait() {
    wait_for 300 "$1 to boot" guest_has_settled "$1"
    if guest_has_died "$1"; then
        echo "lab: $1 ended while it was booting:" >&2
        tail -n 15 "$LAB_DIR/log/$1.log" >&2
        return 1
    fi
    [[ $1 != node4 ]] || initiator_up
}

# guest_run GUEST SCRIPT: prints the script's output and returns its status.
guest_run() {
    local connection line
    exec {connection}<>"/dev/tcp/$(guest_address "$1")/7000"
    # A daemon that the script starts keeps the connection open, so a marker ends the reply.
    printf '(set -e\n%s\n) </dev/null\necho "@exit $?"\nexit\n' "$2" >&"$connection"
    while IFS= read -r line <&"$connection"; do
        if [[ $line == *"@exit "* ]]; then
            exec {connection}>&-
            printf %s "${line%@exit *}"
            return "${line##* }"
        fi
        echo "$line"
    done
    return 1
}

power_cycle() {
    stop "$1"
    guest_start "$1"
    guest_wait "$1"
}

# A reboot on an empty disk is the sure way to end an orchestrator's tasks and mounts.
guests_reset() {
    local guest
    for guest in "$@"; do
        stop "$guest"
        mkfs.ext4 -qF "$LAB_DIR/$guest.disk" >/dev/null
        guest_start "$guest"
    done
    for guest in "$@"; do guest_wait "$guest"; done
}

# The root filesystem is cached in a guest and would serve a stale build, so the driver goes through /lab.
install_driver() {
    local disk
    install --strip "$1" "$LAB_DIR/share/bin/rbd-csi"
    for disk in "$LAB_DIR"/*.disk; do
        [[ -e $disk ]] || continue
        guest_run "$(basename "$disk" .disk)" 'install /lab/bin/rbd-csi /usr/local/bin/rbd-csi'
    done
}

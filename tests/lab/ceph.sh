# shellcheck shell=bash disable=SC2154
# One monitor, manager and OSD with cephx on, a pool `rbd`, and a user `csi` that has only `profile rbd`.

write_ceph_conf() {
    # Every snapshot and new pool waits for a monitor commit, by default up to a second.
    local tuning=$'paxos_propose_interval = 0.1\nosd_memory_target = 1073741824'
    # Figures are taken with Ceph's defaults.
    [[ $LAB != bench ]] || tuning=
    cat >"$CEPH_CONF" <<CONF
[global]
fsid = $1
mon_host = [v2:$host:3300,v1:$host:6789]
public_addr = $host
keyring = $2/keyring
run_dir = $2
crash_dir = $2/crash
admin_socket =
log_file =
mon_cluster_log_to_file = false
auth_allow_insecure_global_id_reclaim = false
mon_allow_pool_delete = true
mon_allow_pool_size_one = true
mon_data_avail_crit = 1
mon_data_avail_warn = 1
mon_max_pg_per_osd = 2000
mon_warn_on_pool_no_redundancy = false
osd_crush_chooseleaf_type = 0
osd_pool_default_size = 1
osd_pool_default_pg_autoscale_mode = off
$tuning
[mon]
mon_data = $2/mon
mgr_initial_modules =
[mgr]
mgr_data = $2/mgr
[osd]
osd_data = $2/osd
osd_objectstore = bluestore
bluestore_block_create = true
bluestore_block_size = 107374182400
CONF
}

# ceph_make DIRECTORY PREFIX: makes and starts the cluster of $CEPH_CONF and $host. PREFIX begins its daemons' names.
ceph_make() {
    local dir=$1 fsid osd key_type old_type=() chosen_type=() ciphers=()
    if is_on_forky; then
        key_type=$(<"$LAB_DIR/key-type")
        # The gateway runs this machine's Ceph, as the administrator.
        old_type=(--key-type aes) chosen_type=(--key-type "$key_type")
        ciphers=(--auth-allowed-ciphers 'aes,aes256k' --auth-preferred-cipher "$key_type")
    fi
    fsid=$(</proc/sys/kernel/random/uuid)
    osd=$(</proc/sys/kernel/random/uuid)
    mkdir -p "$dir"/{mon,mgr,osd}
    write_ceph_conf "$fsid" "$dir"
    {
        local new_key=(ceph-authtool "$dir/keyring" --gen-key --name)
        "${new_key[@]}" mon. --create-keyring --cap mon 'allow *'
        "${new_key[@]}" client.admin "${old_type[@]}" --cap mon 'allow *' --cap osd 'allow *' --cap mgr 'allow *'
        "${new_key[@]}" mgr.a --cap mon 'allow profile mgr' --cap osd 'allow *'
        "${new_key[@]}" osd.0 --cap mon 'allow profile osd' --cap osd 'allow *' --cap mgr 'allow profile osd'
        "${new_key[@]}" client.csi "${chosen_type[@]}" --cap mon 'profile rbd' --cap osd 'profile rbd' --cap mgr 'profile rbd'
        monmaptool --create --fsid "$fsid" "${ciphers[@]}" --addv a "[v2:$host:3300,v1:$host:6789]" "$dir/monmap"
        ceph-mon --id a --mkfs --monmap "$dir/monmap" --keyring "$dir/keyring"
        start "$2mon" ceph-mon -f --id a
        start "$2mgr" ceph-mgr -f --id a
        ceph-osd --id 0 --mkfs --osd-uuid "$osd" --no-mon-config
        timeout 120 ceph osd new "$osd" 0
        start "$2osd" ceph-osd -f --id 0
        ceph osd pool create rbd 8
        timeout 120 rbd pool init rbd
    } >>"$LAB_DIR/log/ceph-setup.log" 2>&1 &
    if ! wait $!; then
        tail -n 20 "$LAB_DIR"/log/{ceph-setup,"$2"mon,"$2"osd}.log >&2
        return 1
    fi
    ceph-authtool "$dir/keyring" --name client.csi --print-key >"$dir.key"
}

ceph_up() {
    ceph_make "$LAB_DIR/ceph" ''
    jq --arg monitor "$host" '.[0].monitors = [$monitor]' "$scripts/../../deploy/nomad/config.json" >"$RBD_CSI_CONFIG"
}

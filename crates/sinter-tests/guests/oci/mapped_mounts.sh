#!/bin/bash
# case: outside root sinter-only needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
# Id-mapped mounts, whose sources only the node's root can reach. Not every runc has them.
. "$GUESTS/oci/oci.bash"
printf '6.3\n%s\n' "$(uname -r)" | sort --version-sort --check=quiet || skip "needs Linux 6.3"

mkdir -m 700 hidden
mount --mkdir -t tmpfs volume hidden/volume
mount --make-shared hidden/volume
mount --mkdir -t tmpfs below hidden/volume/below
touch hidden/volume/{file,below/file}
bundle box 'exec sleep 1000' '.linux.namespaces += [{type: "user"}]
    | .linux.uidMappings = [{containerID: 0, hostID: 100000, size: 65536}] | .linux.gidMappings = .linux.uidMappings
    | def volume(place; options): {destination: place, source: "../hidden/volume", options: options};
    .mounts += [volume("/plain"; ["rbind"]), volume("/top"; ["rbind", "idmap"]), volume("/all"; ["rbind", "ridmap"]),
        volume("/own"; ["bind"]) + ([{containerID: 0, hostID: 100007, size: 1}] | {uidMappings: ., gidMappings: .})]'
chown -R 100000:100000 box/rootfs
launch box
expect_mode box domain
expect "65534 0 65534 0 7" "$(runtime exec box stat -c %u /plain/file /top/file /top/below/file /all/below/file /own/file </dev/null | xargs)"
runtime exec box touch /top/new </dev/null
expect 0 "$(stat -c %u hidden/volume/new)"
runtime delete --force box
[ -e hidden/volume/below/file ] || fail "a mount below the source is gone"
expect_nothing_left

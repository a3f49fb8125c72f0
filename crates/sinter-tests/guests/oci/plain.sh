#!/bin/bash
# case: outside root needs=runc needs=jq needs=busybox needs=cc uses=sinter-runc timeout=60
# A container that no monitor can serve runs as under runc, and `sinter ps` and the engine's log say why.
# shellcheck disable=SC2016 # The quoted scripts are for the containers.
. "$GUESTS/oci/oci.bash"
OPTIONS+=(--log "$PWD/log")

# plain WORDS JQ-EDIT
plain() {
    jq "$2" usual.json >box/config.json
    rm -f log
    launch box
    expect_mode box plain
    if is_sinter; then
        grep -q "level=warning.*box runs on plain Linux, since .*$1" log || fail "$2: $(cat log)"
        sinter ps >listed
        grep -q "^box .*on plain Linux, since .*$1" listed || fail "$2: $(cat listed)"
        expect "$(cat box.pid)" "$(sinter ps box --json | jq '.plain[].pid')"
    fi
    runtime delete --force box
}

bundle box 'exec sleep 1000'
cp box/config.json usual.json
plain annotation '.annotations["sinter.plain"] = "true"'
plain CAP_NET_ADMIN '.process.capabilities[] += ["CAP_NET_ADMIN"]'
plain memfd_create '.linux.seccomp = {defaultAction: "SCMP_ACT_ALLOW", syscalls: [{names: ["memfd_create"], action: "SCMP_ACT_ERRNO"}]}'
plain io_uring_setup '.linux.seccomp = {defaultAction: "SCMP_ACT_ALLOW", syscalls: [{names: ["io_uring_setup"], action: "SCMP_ACT_KILL"}]}'
plain processes '.linux.resources.pids.limit = 10'
chmod u+s box/rootfs/bin/busybox
plain "privileges from /bin/" '.process.user.uid = 5 | .process.noNewPrivileges = false'

echo "== what it is given"
bundle given 'env | sort; id; umask; ls /proc/$$/fd; grep -E "^(Cap|SigBlk|NoNew|Seccomp:)" /proc/self/status; yes | head -n 1; sync' '
    .annotations["sinter.plain"] = "true" | .process.noNewPrivileges = false | .process.user.uid = 5
    | .linux.seccomp = {defaultAction: "SCMP_ACT_ALLOW", syscalls: [{names: ["sync"], action: "SCMP_ACT_KILL"}]}'
run given

echo "== the kernel's filter compares whole arguments"
cc -x c -static -o probe - <<'C'
#include <errno.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>
int main(void) {
    long calls[] = {SYS_getpgid, SYS_getsid, SYS_getpriority, SYS_sched_getscheduler, SYS_fsync, SYS_syncfs, SYS_fdatasync};
    long values[] = {9, 0x100000008, 0x100000009, 0x10000000a, 0x200000009, 0x200000000};
    for (int call = 0; call < 7; call++, puts(""))
        for (int value = 0; value < 6; value++) printf("%d", syscall(calls[call], values[value], 0) < 0 && errno == EDOM);
    return 0;
}
C
bundle compared 'exec /probe' '.annotations["sinter.plain"] = "true" | .linux.seccomp = {defaultAction: "SCMP_ACT_ALLOW",
    architectures: ["SCMP_ARCH_X86_64", "SCMP_ARCH_X86"], syscalls: [
    {getpgid: "EQ", getsid: "NE", getpriority: "LT", sched_getscheduler: "LE", fsync: "GT", syncfs: "GE", fdatasync: "MASKED_EQ"}
    | to_entries[] | {names: [.key], action: "SCMP_ACT_ERRNO", errnoRet: 33,
        args: [{index: 0, value: 4294967305, valueTwo: 9, op: ("SCMP_CMP_" + .value)}]}]}'
cp probe compared/rootfs
run compared
expect_nothing_left

#!/bin/bash
# case: outside root needs=runc needs=jq needs=busybox uses=sinter-runc timeout=60
# shellcheck disable=SC2016 # The quoted scripts are for the containers.
. "$GUESTS/oci/oci.bash"

echo "== what a container is given"
bundle given 'echo $$ $PPID $PWD; env | sort; id; hostname; cat /proc/sys/kernel/hostname; umask; ulimit -n
    grep ^Cap /proc/self/status; ls /proc/$$/fd; ps -o pid,user,args | cut -c -30 | head -n 2; touch /x; exit 7' '
    .process.cwd = "/tmp" | .process.env += ["Z=1", "A=2"] | .hostname = "box"
    | .process.user = {uid: 5, gid: 6, additionalGids: [7], umask: 23}'
served given

echo "== nothing leads out of its root"
bundle walls 'echo /proc/[0-9]*; for path in /../.. /proc/1/root/.. /proc/self/root /proc/self/cwd/../..; do cat $path/whose; done
    exec 3</; cat /proc/self/fd/3/../whose /dev/fd/3/whose; readlink /proc/1/exe
    mknod /shared/kmsg c 1 11 && head -c 0 /shared/kmsg; head -c 2 /dev/zero | wc -c' 'allow("MKNOD")'
served walls

echo "== pid 1"
bundle init 'for signal in TERM KILL STOP; do kill -$signal 1; done; echo alive
    (sleep 0 &); trap "echo handled" USR1; kill -USR1 1; sleep 1000 & exit 3'
served init

echo "== names and IPC are its own"
bundle names 'hostname other; hostname; echo 4096 >/proc/sys/kernel/msgmax; cat /proc/sys/kernel/msgmax' '
    allow("SYS_ADMIN") | .linux.readonlyPaths = []'
run names

echo "== seccomp"
bundle seccomp 'mkdir /shared/a; kill -0 $$; kill -CONT $$; sync; echo $?; uname; echo $?; exec rmdir /x' '
    .linux.seccomp = {defaultAction: "SCMP_ACT_ALLOW", syscalls: [
        {names: ["mkdir", "mkdirat", "of_another_machine"], action: "SCMP_ACT_ERRNO", errnoRet: 28},
        {names: ["kill"], action: "SCMP_ACT_ERRNO", args: [{index: 1, value: 0, op: "SCMP_CMP_GT"}]},
        {names: ["sync"], action: "SCMP_ACT_KILL"}, {names: ["rmdir"], action: "SCMP_ACT_TRAP"}]}'
run seccomp

echo "== a terminal"
bundle terminal 'tty; echo own >/dev/tty' '.process.terminal = true'
script --quiet --return --command "$RUNTIME ${OPTIONS[*]} run --bundle terminal terminal" /dev/null | grep -Eao '/dev/pts/.|own'
expect_nothing_left

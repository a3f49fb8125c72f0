#!/bin/bash
# case: outside root needs=runc needs=jq needs=busybox needs=cc needs=setcap uses=sinter-runc timeout=60
# Set-id bits and file capabilities count unless the bundle, the mount or the program forbids that.
# shellcheck disable=SC2016 # The quoted scripts are for the containers.
. "$GUESTS/oci/oci.bash"

cc -x c -static -o show - <<'C'
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/prctl.h>
#include <unistd.h>
int main(int count, char **words) {
    if (count > 1) return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || execv(words[1], words + 1);
    printf("%s: secure %lu, secret %d", words[0], getauxval(AT_SECURE), open("/secret", O_RDONLY) >= 0);
    char line[200];
    for (FILE *status = fopen("/proc/self/status", "r"); fgets(line, sizeof line, status);)
        if (strstr(line, "id:") == line + 1 && line[0] != 'P' || !strncmp(line, "Cap", 3) || !strncmp(line, "NoNew", 5))
            printf(" %.*s", (int)strlen(line) - 1, line);
    return puts("") < 0;
}
C

# programs FOLDER
programs() {
    mkdir -p "$1"
    install -m 755 show "$1/plain"
    install -m 4755 show "$1/root"
    install -m 4755 -o 9 show "$1/other"
    install -m 2755 -g 9 show "$1/group"
    for name in effective permitted unbounded; do install -m 755 show "$1/$name"; done
    install -m 4755 show "$1/both"
    setcap cap_dac_override=ep "$1/effective" cap_dac_override=p "$1/permitted" cap_kill=ep "$1/both" \
        cap_sys_time=ep "$1/unbounded"
}

user='allow("DAC_OVERRIDE") | .process.user = {uid: 5, gid: 6} | .process.capabilities.ambient = []
    | .process.capabilities.inheritable = [] | .process.capabilities.permitted = [] | .process.capabilities.effective = []'
# try ID SCRIPT EDIT
try() {
    echo "== $1"
    bundle "$1" "$2" "$user | $3"
    programs "$1/rootfs/programs"
    install -m 600 /dev/null "$1/rootfs/secret"
    run "$1"
}

try allowed 'cd /programs; for name in plain root other group effective permitted both unbounded; do ./$name; done
    ./plain ./root; /nosuid/root; /nosuid/effective' '.process.noNewPrivileges = false
    | .mounts += [{destination: "/nosuid", source: "rootfs/programs", options: ["bind", "nosuid"]}]'
try root 'cd /programs; ./other; ./group; ./effective' '.process.noNewPrivileges = false | .process.user = {uid: 0, gid: 0}
    | allow("SETUID") | allow("SETGID") | .process.capabilities |= (.permitted = .bounding | .effective = .bounding | .inheritable = [] | .ambient = [])'
try forbidden 'cd /programs; ./root; ./group; ./effective' '.process.noNewPrivileges = true'
try kept '' '.process.noNewPrivileges = true | .process.args = ["/programs/effective"]
    | .process.capabilities.permitted = ["CAP_DAC_OVERRIDE"]'
echo "== a file from outside the container"
bundle foreign 'exec /proc/self/fd/3' "$user | .process.noNewPrivileges = false"
runtime run --preserve-fds 1 --bundle foreign foreign </dev/null 3<allowed/rootfs/programs/root
expect_nothing_left

#!/bin/bash
# A Go program, static and dynamic, that makes namespaces and sandboxes itself. Its runtime signals threads by their ids.
# case: outside needs=go needs=cc timeout=240
. "$GUESTS/apps/apps.bash"

cat >main.go <<'END'
package main

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"
	"unsafe"
)

func inNamespace(how syscall.SysProcAttr) {
	command := exec.Command("sh", "-c", "echo inner >/proc/sys/kernel/hostname; uname -n")
	command.SysProcAttr = &how
	text, err := command.CombinedOutput()
	fmt.Printf("%q %v\n", text, err)
}

func main() {
	// Only a signal to its thread lets the collector stop one of these.
	for i := 0; i < 3; i++ {
		go func() {
			for {
			}
		}()
	}
	time.Sleep(50 * time.Millisecond)
	inNamespace(syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWUTS})
	steps := []syscall.SockFilter{{0x20, 0, 0, 0}, {0x15, 0, 1, syscall.SYS_MKDIRAT}, {6, 0, 0, 0x50012}, {6, 0, 0, 0x7fff0000}}
	_, _, errno := syscall.Syscall(317, 1, 1, uintptr(unsafe.Pointer(&syscall.SockFprog{Len: 4, Filter: &steps[0]})))
	fmt.Println(errno, os.Mkdir("made", 0777))
	runtime.GC()
	fmt.Println(syscall.Setgid(syscall.Getgid()))
	inNamespace(syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUTS})
}
END
export GOCACHE=$CACHE/go
CGO_ENABLED=0 go build -o static main.go
go build -ldflags=-linkmode=external -o dynamic main.go
$RUN ./static
$RUN ./dynamic

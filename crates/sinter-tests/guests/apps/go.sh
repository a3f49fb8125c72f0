#!/bin/bash
# A Go program, static and dynamic: goroutines that never yield, TCP and a child process.
# case: outside needs=go needs=cc bypass timeout=240
. "$GUESTS/apps/apps.bash"

cat >main.go <<'END'
package main

import (
	"fmt"
	"io"
	"net"
	"os/exec"
	"runtime"
)

func main() {
	for i := 0; i < 3; i++ {
		go func() {
			for {
			}
		}()
	}
	listener, _ := net.Listen("tcp", "127.0.0.1:0")
	go func() {
		client, _ := net.Dial("tcp", listener.Addr().String())
		client.Write(make([]byte, 1<<20))
		client.Close()
	}()
	server, _ := listener.Accept()
	fmt.Println(io.Copy(io.Discard, server))
	runtime.GC()
	output, err := exec.Command("echo", "from a child").Output()
	fmt.Println(string(output), err)
}
END
export GOCACHE=$CACHE/go
CGO_ENABLED=0 go build -o static main.go
go build -ldflags=-linkmode=external -o dynamic main.go
$RUN sh -c './static >first & ./dynamic; wait; cat first'

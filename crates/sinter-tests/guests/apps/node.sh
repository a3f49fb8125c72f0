#!/bin/bash
# Node: HTTP, hot code, a worker thread, a child process and files.
# case: needs=node bypass timeout=60
. "$GUESTS/apps/apps.bash"

cat >main.mjs <<'END'
import { execFileSync } from "node:child_process";
import { once } from "node:events";
import { readFile, writeFile } from "node:fs/promises";
import http from "node:http";
import { text } from "node:stream/consumers";
import { Worker } from "node:worker_threads";

const server = http.createServer((request, reply) => reply.end(request.url.slice(1))).listen(8000, "127.0.0.1");
await once(server, "listening");
const ask = async (n) => Number(await text((await once(http.get(`http://127.0.0.1:8000/${n}`), "response"))[0]));
console.log((await Promise.all(Array.from({ length: 100 }, (_, n) => ask(n)))).reduce((a, b) => a + b));
server.close();

const sum = "let s = 0; for (let i = 0; i < 2e7; i++) s = (s + i) % 9973; require('worker_threads').parentPort.postMessage(s)";
console.log(await once(new Worker(sum, { eval: true }), "message"));
await writeFile("file", execFileSync("echo", ["from a child"]));
console.log(await readFile("file", "utf8"));
END
node main.mjs

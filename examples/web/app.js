// Answers each request with its number, which Redis keeps. Needs no package besides Node.
const http = require("node:http");
const net = require("node:net");
const readline = require("node:readline");

const unanswered = [];
const redis = net.connect({ host: "127.0.0.1", port: process.env.REDIS_PORT, noDelay: true });

// Redis answers in order, each INCR with a line such as ":42".
readline.createInterface({ input: redis }).on("line", (reply) => {
  unanswered.shift().end(`You are visitor ${reply.slice(1)}.\n`);
});

// The pod file has this program started again.
redis.on("close", () => {
  console.error("Redis has gone");
  process.exit(1);
});

const server = http.createServer((request, response) => {
  unanswered.push(response);
  redis.write("INCR visitors\r\n");
});
server.listen(process.env.PORT, "127.0.0.1", () => console.log(`listening on port ${process.env.PORT}`));

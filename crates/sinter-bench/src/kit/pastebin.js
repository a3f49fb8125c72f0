// A pastebin: a request's body is stored in Redis, and the reply names it.
const http = require("node:http");
const net = require("node:net");
const readline = require("node:readline");

const redis = net.connect({ host: "127.0.0.1", port: 6379, noDelay: true });
const waiting = [];
readline.createInterface({ input: redis, crlfDelay: Infinity }).on("line", (line) => waiting.shift()(line));

function command(words, then) {
  waiting.push(then);
  redis.write(`*${words.length}\r\n` + words.map((word) => `$${Buffer.byteLength(word)}\r\n${word}\r\n`).join(""));
}

let pastes = 0;
const server = http.createServer({ noDelay: true }, (request, reply) => {
  let text = "";
  request.setEncoding("utf8").on("data", (part) => (text += part));
  request.on("end", () => {
    const name = `paste/${pastes++}`;
    command(["SET", name, text], (answer) => {
      reply.statusCode = answer === "+OK" ? 201 : 500;
      reply.end(`/${name}\n`);
    });
  });
});
server.listen(8004, "127.0.0.1");

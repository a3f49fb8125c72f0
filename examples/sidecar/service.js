// Answers with what the sidecar has told it about the request.
const http = require("node:http");

const server = http.createServer((request, response) => {
  response.setHeader("Content-Type", "application/json");
  response.end(`${JSON.stringify({ path: request.url, id: request.headers["x-request-id"] })}\n`);
});
server.listen(process.env.PORT, "127.0.0.1");

// Runs a script in a sandbox twice, as one call and as a stream, knowing only the proto. Prints what came back.
const grpc = require("@grpc/grpc-js");
const loader = require("@grpc/proto-loader");

const [proto, address, workspace, script] = process.argv.slice(2);
const { SandboxService } = grpc.loadPackageDefinition(loader.loadSync(proto, { enums: String, defaults: true })).sandboxd.v1;
const service = new SandboxService(address, grpc.credentials.createInsecure());
const request = {
  spec: { workspace: Buffer.from(workspace), environment: [Buffer.from(`PATH=${process.env.PATH}`)] },
  command: { script: Buffer.from(script) },
};
const input = Buffer.from("from node\n");

function summary({ exitCode, ending, denials }, stdout) {
  return { exitCode, ending, stdout: stdout.toString(), denied: denials.map((denial) => denial.target) };
}

function unary() {
  return new Promise((resolve, reject) => {
    service.run({ ...request, stdin: input }, (error, response) =>
      error ? reject(error) : resolve(summary(response.result, response.result.stdout)),
    );
  });
}

async function streamed() {
  const call = service.stream();
  call.write({ start: { run: request } });
  call.write({ stdin: input });
  call.end();
  const chunks = [];
  for await (const message of call) {
    if (message.stdout) chunks.push(message.stdout);
    if (message.result) return summary(message.result, Buffer.concat(chunks));
  }
}

async function main() {
  console.log(JSON.stringify({ unary: await unary(), streamed: await streamed() }));
  service.close();
}

main();

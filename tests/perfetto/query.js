// Runs SQL on a trace with Perfetto's own engine, and prints each query's rows as one line of JSON.
// The engine is the WebAssembly worker of Perfetto's UI; no browser and no socket is involved.
//
//   node query.js UI_FOLDER TRACE SQL...
const fs = require("fs");
const path = require("path");
const vm = require("vm");

// Optimising the engine takes longer than running the tests' queries without.
require("v8").setFlagsFromString("--no-wasm-tier-up --no-wasm-dynamic-tiering");

// Just enough protobuf for the engine's RPC.
function varint(number) {
  const bytes = [];
  for (; number > 127; number = Math.floor(number / 128)) bytes.push(number % 128 | 128);
  return Buffer.from([...bytes, number]);
}
const numberField = (id, number) => Buffer.concat([varint(id * 8), varint(number)]);
const bytesField = (id, bytes) => Buffer.concat([varint(id * 8 + 2), varint(bytes.length), bytes]);

class Reader {
  constructor(bytes) {
    this.bytes = bytes;
    this.at = 0;
  }
  get done() {
    return this.at >= this.bytes.length;
  }
  varint() {
    let value = 0n;
    for (let shift = 0n, byte = 128; byte & 128; shift += 7n) {
      byte = this.bytes[this.at++];
      value |= BigInt(byte & 127) << shift;
    }
    return value;
  }
  take(size) {
    return this.bytes.subarray(this.at, (this.at += size));
  }
}

// All the values of one field of a message.
function field(message, id) {
  const values = [];
  for (const reader = new Reader(message); !reader.done; ) {
    const tag = Number(reader.varint());
    const type = tag & 7;
    const value = type === 0 ? reader.varint() : reader.take(type === 2 ? Number(reader.varint()) : type === 1 ? 8 : 4);
    if (tag >> 3 === id) values.push(value);
  }
  return values;
}

function check(message, errorField) {
  const [error] = field(message, errorField);
  if (error?.length) throw new Error(`Perfetto: ${error}`);
}

// Returns a function that makes one call, and returns the replies' `resultField`s.
async function startEngine(uiFolder) {
  const folder = path.join(uiFolder, fs.readdirSync(uiFolder).find((name) => /^v\d/.test(name)));
  class XMLHttpRequest {
    open(_, url) {
      this.file = path.join(folder, path.basename(url));
    }
    send() {
      this.response = fs.readFileSync(this.file);
    }
  }
  const quiet = { log() {}, warn() {}, error: console.error };
  const worker = { console: quiet, WorkerGlobalScope: class {}, location: { href: "file:///" }, XMLHttpRequest };
  Object.assign(worker, { TextDecoder, TextEncoder, URL, Uint8Array, performance, setTimeout, clearTimeout });
  Object.assign(worker, { self: worker, crypto: require("crypto").webcrypto });
  vm.runInNewContext(fs.readFileSync(path.join(folder, "engine_bundle.js"), "utf8"), worker);
  await new Promise(setImmediate);

  let received = [];
  let sequence = 0;
  const port = { postMessage: (bytes) => received.push(Buffer.from(bytes)) };
  worker.onmessage({ data: port });
  return (method, argument, resultField) => {
    received = [];
    port.onmessage({ data: bytesField(1, Buffer.concat([numberField(1, sequence++), numberField(2, method), argument])) });
    const replies = field(Buffer.concat(received), 1);
    replies.forEach((reply) => check(reply, 5));
    return replies.flatMap((reply) => field(reply, resultField));
  };
}

function* cells(batch) {
  const [types, integers, floats, strings] = [1, 2, 3, 5].map((id) => new Reader(Buffer.concat(field(batch, id))));
  const texts = strings.bytes.toString().split("\0").values();
  const next = {
    2: () => Number(BigInt.asIntN(64, integers.varint())),
    3: () => floats.take(8).readDoubleLE(),
    4: () => texts.next().value,
  };
  while (!types.done) yield next[types.varint()]?.() ?? null;
}

async function main([uiFolder, trace, ...queries]) {
  const [APPEND, FINISH, QUERY] = [1, 2, 3];
  const call = await startEngine(uiFolder);
  for await (const piece of fs.createReadStream(trace, { highWaterMark: 1 << 24 })) {
    call(APPEND, bytesField(101, piece), 201).forEach((result) => check(result, 2));
  }
  call(FINISH, Buffer.alloc(0), 212).forEach((result) => check(result, 1));
  for (const sql of queries) {
    const results = call(QUERY, bytesField(103, bytesField(1, Buffer.from(sql))), 203);
    results.forEach((result) => check(result, 2));
    const width = field(results[0], 1).length;
    const values = results.flatMap((result) => field(result, 3)).flatMap((batch) => [...cells(batch)]);
    console.log(JSON.stringify(Array.from({ length: values.length / width }, (_, row) => values.slice(row * width, (row + 1) * width))));
  }
}

main(process.argv.slice(2));

// Usage: node ioredis.js PORT. It uses ioredis with its default settings, and throws if a reply is wrong.
const assert = require("node:assert/strict");
const Redis = require("ioredis");

async function main(port) {
	const [redis, rival] = [new Redis(port, "127.0.0.1"), new Redis(port, "127.0.0.1")];
	for (const client of [redis, rival]) {
		client.on("error", assert.ifError);
	}
	assert.deepEqual(await redis.pipeline().set("n", 1, "EX", 100).incr("n").hset("h", { f: "v" }).exec(), [[null, "OK"], [null, 2], [null, 1]]);
	assert.deepEqual(await redis.hgetall("h"), { f: "v" });
	assert.deepEqual(await redis.mget("n", "absent"), ["2", null]);
	assert.deepEqual((await redis.scanStream().toArray()).flat().sort(), ["h", "n"]);

	const [[failure], second] = await redis.multi().incr("h").incr("n").exec();
	assert.match(failure.message, /^WRONGTYPE/);
	assert.deepEqual(second, [null, 3]);

	await redis.watch("n");
	await rival.incr("n");
	assert.equal(await redis.multi().set("n", 0).exec(), null);
	assert.equal(await redis.get("n"), "4");
	await Promise.all([redis.quit(), rival.quit()]);
	console.log("ok");
}

main(Number(process.argv[2]));

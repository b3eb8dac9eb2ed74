// Prints the JSON schema of an object with each of zod's standard types, by the type's source.
const { z } = require("zod");

const tagged = (tag) => z.object({ kind: z.literal(tag).default(tag) });
const tree = z.object({
  get children() {
    return z.array(tree);
  },
});
const types = [
  ..."string number int int32 uint32 float32 float64 boolean null any unknown json stringbool".split(" "),
  ..."email url httpUrl hostname uuid uuidv4 uuidv7 guid cuid cuid2 ulid nanoid xid ksuid emoji jwt e164".split(" "),
  ..."ipv4 ipv6 cidrv4 cidrv6 mac base64 base64url hex".split(" "),
].map((name) => [name, z[name]]);
const built = [
  () => z.iso.date(),
  () => z.iso.time(),
  () => z.iso.datetime(),
  () => z.iso.datetime({ local: true, offset: true }),
  () => z.iso.duration(),
  () => z.string().min(2).max(9).regex(/^\p{L}+\/?$/u),
  () => z.string().startsWith("a").endsWith("z").includes("m").lowercase(),
  () => z.number().positive().lt(1e3).multipleOf(0.5),
  () => z.literal(["a", 1]),
  () => z.enum(["a", "b"]).nullable(),
  () => z.string().optional().describe("A note").meta({ deprecated: true }).readonly(),
  () => z.array(z.int()).min(1).max(3),
  () => z.tuple([z.string(), z.int()]),
  () => z.tuple([z.string()], z.boolean()),
  () => z.record(z.string(), z.number()),
  () => z.record(z.enum(["a", "b"]), z.number()),
  () => z.partialRecord(z.enum(["a", "b"]), z.number()),
  () => z.record(z.uuid(), z.number()),
  () => z.union([z.string(), z.int()]),
  () => z.xor([z.string(), z.int()]),
  () => z.discriminatedUnion("kind", [tagged("a"), tagged("b")]),
  () => z.intersection(z.looseObject({ a: z.int() }), z.looseObject({ b: z.int() })),
  () => z.object({ a: z.int() }).catchall(z.string()),
  () => z.templateLiteral([z.int(), "px"]),
  () => z.never().optional(),
  () => tree,
].map((make) => [String(make), make]);

const schemas = {};
for (const [name, make] of [...types, ...built]) {
  for (const target of ["draft-2020-12", "draft-7"]) {
    schemas[`${name} in ${target}`] = z.toJSONSchema(z.object({ x: make() }), { target, io: "input" });
  }
}
console.log(JSON.stringify(schemas));

package zk

// The rest of this file is for those who change the package.
//
// # The stored format
//
// The sizes in brackets are in bytes. The tests have a golden node.
//
//	Node                          Data
//	<root>/clock                  none; it is written to learn the time
//	<root>/<shard>                how many records the last sweep left, in decimal, with one more for each 4 KiB of a value
//	<root>/<shard>/<key>          the version 01, guard (8), TTL in milliseconds (8), value
//	<root>/<shard>/<key>/<guard>  none
//
// The shard is the low byte of the key's CRC-32 (IEEE), in two hex digits. A record expires at its node's mtime
// plus the TTL. A fence is the zxid that last wrote the node.
//
// The guard is random. Its child node, which is named in hex, tells one incarnation of a path from the next.
//
// While a record is listed, all bits of its TTL are ones, and it has two more nodes without data. entries.go gives their paths.

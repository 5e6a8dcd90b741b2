// Package redis is a store on Redis 6.0 or later, or Valkey: standalone, Cluster or Sentinel.
//
// Redis can lose acknowledged writes in three ways, and by default the store guards against each:
//
//   - Eviction. Under a volatile-* policy, records get no TTL, and the store expires them
//     itself. Under an allkeys-* policy it refuses new keys.
//   - A failover. While the primary has a replica, a replica must confirm each new claim.
//   - A crash. The store remembers its recent writes, and makes them again on the new server.
//
// A crash still loses what no running process remembers, unless the server has an append-only file.
//
// Importing the package registers these URLs, each also with rediss for TLS:
//
//	redis://[user:password@]host[:6379][/db]
//	redis+cluster://[user:password@]host[:6379][,host...]
//	redis+sentinel://[user:password@]host[:26379][,host...]/master[/db]
//
// It also takes the URLs of go-redis's ParseURL, ParseClusterURL and ParseFailoverURL.
package redis

// A map of this package, in the order in which a batch passes through it:
//
//	send.go         checks the server before and after the batch, and refuses the calls that are not safe now
//	primary.go      polls INFO, and keeps the latest answer as a view
//	incarnation.go  notices a restart or a failover, and holds new calls back after it
//	namespace.go    the keys through which processes tell each other of a restoration or an index
//	exchange.go     turns operations into commands (dialect.go, claim.go, scripts.go), and replies into answers
//	replicas.go     waits for replicas to confirm the batch
//	restore.go      remembers the batch's writes, and makes them again on a server that has lost them
//
// patch.go changes a part of a large value.
//
// names.go says how a list is stored, and list.go and cursor.go read it. confirm.go keeps the remembered tasks up to date.
//
// On a server that evicts keys with a TTL, eviction.go keeps each record's expiry in an index instead,
// sweep.go deletes the expired records, and protect.go moves existing records into the index.

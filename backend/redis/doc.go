// Package redis is a store on Redis 6.0 or later, or Valkey: standalone, Cluster or Sentinel.
//
// Redis can lose acknowledged writes in three ways, and by default the store meets each:
//
//   - Eviction. Under a volatile-* policy, records get no TTL, and the store expires them
//     itself. Under an allkeys-* policy it refuses new keys.
//   - A failover. While the primary has a replica, a replica confirms each win.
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

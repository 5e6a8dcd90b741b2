package etcd

// The rest of this file is for those who change the package.
//
// # The stored format
//
// A record is a key and its value, attached to a lease that it shares with other records (leases.go).
// A fence is the revision that last wrote the record.
//
// A record with the key <list>/<id> has a prefix before its value, and while it is listed it has a second
// key and no lease. entries.go gives that layout. The names of those second keys are random, and are reused.

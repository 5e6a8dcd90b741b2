// Package lease is the protocol by which one call holds a key: it claims the key, keeps it
// while work runs, and then records the result or releases the key.
//
// It does not make effects happen exactly once. If a process dies between its effect and
// its record, the lease runs out and the work runs again. A process that is paused can
// outlive its lease; it is cancelled when it wakes, and only a fence turns away what it has sent.
//
// Read the files in the order of a call: claim.go, keep.go, and record.go or release.go.
// A [Group] takes many leases through the same steps at once.
//
// # Words
//
// A claim is the value that marks a key as taken. It holds its owner's nonce and a horizon:
// the time before which it does not expire, counted on the owner's monotonic clock from the
// lease's start. To renew is to swap a claim for one with a later horizon.
//
// During a move, a client has a previous store as well as its own, the new one.
//
// A stray is a Create that failed, and so may still reach the store at any time.
//
// # Invariants
//
//  1. Each value that decides a race holds a random nonce, and each write is answered with
//     the value that stands afterwards. So a call whose reply was lost can be repeated, and
//     the winner still learns that it won.
//  2. A lease starts no later than its first write is sent, and a horizon is computed before
//     the write that carries it. A store never expires a record before the write's start plus
//     its TTL. So any claim that comes back with our nonce stands until its horizon, unless we
//     end it, even if the reply to the write that made it was lost.
//  3. A lease's horizons only grow, and Swap and Delete name the exact value that they
//     replace. So a write that comes late, twice or from a stale holder does nothing, and
//     no lease shrinks.
//  4. Work is cancelled a tenth of the TTL before the furthest horizon that has been seen. The
//     goroutine that does so never calls the store, so no store can delay it.
//  5. A win is reported only with a third of the TTL left. An older one is renewed first.
//  6. A claim is renewed until its work has returned and its record has had one timeout to
//     land, also after the caller has hung up. A large record's wait for the link comes on top. Only
//     Close ends that sooner, and MaxRun if the work is still running and the terms do not keep it.
//  7. A record or a release is never dropped to make room. It is tried until the store answers,
//     or it is too old to be of use. While too many are waiting, claims are refused.
//  8. A release waits for the outcome of its claim, or it could arrive first. After a stray,
//     it is repeated for one more timeout. A claim that was never sent needs no release.
//
// # A move
//
// While the store is changed, a process that has both stores runs beside some that have only the
// previous one, or beside some that have only the new one. So it must keep out both kinds. Each
// store has a lease and a keeper of its own, with one nonce, and 1 to 8 hold for each. One Store
// that wrapped both would not do: it could not answer a write that only one of them had applied.
//
//  9. A key is claimed in the previous store and then in the new, and is won only in both.
//  10. Work is cancelled when either of its leases is lost.
//  11. A record goes to the new store first, and to the previous one unless a successor has
//     the key in the new. A replay copies nothing.
//
// # Why there is one holder
//
// Create succeeds only if no live record stands. So a successor wins only after the holder's
// claim was deleted or has expired. By 3, only the holder can delete it, and it cancels its
// work before it does. By 2, the claim expires no sooner than the furthest horizon, and by 4
// the work is cancelled before that. The tenth is for the work to notice, and for clocks that
// run at different rates; they need not agree on the time.
//
// There is one result because a record replaces only its own claim, or no record at all.
//
// # Timeline
//
//	0         1/3                 2/3             9/10   1 TTL
//	├──────────┼───────────────────┼────────────────┼─────┤
//	claim      renewal is sent     sent again, if   work is    the key may pass
//	is sent                        no answer came   cancelled  to someone else
//
// A renewal that is confirmed starts the line again, from when it was asked for.
//
// # Locks
//
// Lease.mu, dormant.mu and watches.mu are each taken alone, but for recordLeaves, which the
// queue calls under its own lock. None is held while a store, an observer or a logger is called.
package lease

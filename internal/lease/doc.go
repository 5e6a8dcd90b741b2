// Package lease is the protocol by which one call holds a key: it claims the key, renews the claim
// while work runs, and then records the result or releases the key.
//
// It does not make effects happen exactly once. If a process dies between its effect and
// its record, the lease runs out and the work runs again. A process that is paused can
// outlive its lease. Its work is cancelled when it wakes, and only a fence turns away what it has sent.
//
// Start with lease.go, and then read the files in the order of a call: claim.go, keep.go, renew.go,
// and record.go or release.go. A batch is claimed and renewed by the same code as a single key, and ends in endall.go.
//
// # States
//
//	               Create                       Swap: the work succeeded
//	┌────────┐ ─────────────► ┌─────────┐ ─────────────────────────────► ┌──────┐
//	│ absent │                │ running │ ──┐ Swap: renewal              │ done │
//	└────────┘ ◄───────────── └─────────┘ ◄─┘                            └──────┘
//	    ▲       Delete: the work failed                                    │
//	    │       expiry: its process died                                   │
//	    └──────────────── expiry of the retention, or Forget ──────────────┘
//
// That is the record of a Do or a Once. A lock never becomes done.
//
// # Words
//
// A claim is the value that marks a key as taken. It has its owner's nonce and a horizon.
// The horizon is the time before which the claim does not expire, counted on the owner's monotonic
// clock from when the first Create was sent. To renew is to swap a claim for one with a later horizon.
//
// A hold is what the owner knows of its claim in one store. A [Lease] has one hold, or two during a move.
//
// A Create is in doubt if it was sent and then failed, as by a timeout. It may still reach the store at any time.
//
// # Invariants
//
//  1. Each value that decides a race holds a random nonce, and each write is answered with
//     the value that stands afterwards. So a call whose reply was lost can be repeated, and
//     the winner still learns that it won.
//  2. A hold starts no later than its first write is sent, and a horizon is computed before
//     the write that carries it. A store never expires a record before the write's start plus
//     its TTL. So any claim that comes back with our nonce stands until its horizon, unless we
//     end it, even if the reply to the write that made it was lost.
//  3. A hold's horizons only grow, and Swap and Delete name the exact value that they
//     replace. So a write that comes late, twice or from a stale holder does nothing, and
//     no lease shrinks.
//  4. Work is cancelled a tenth of the TTL before the furthest horizon that has been seen. The
//     goroutine that cancels it never calls the store, so no store can delay it.
//  5. A win is reported only with a third of the TTL left. An older win is renewed first.
//  6. A claim is renewed until its work has returned and its record has had one timeout to be stored,
//     also after the caller has hung up. A bulk record's wait for the link comes on top. Only
//     Close ends renewal sooner, and a MaxRun that the user has set, if the work is still running.
//  7. A record or a release is never dropped to make room. It is tried until the store answers,
//     or until it is too old to be of use. While too many are waiting, claims are refused.
//  8. A release waits for the outcome of its Create, or it could arrive first. After a Create in
//     doubt, the release is repeated for one more timeout. A Create that was never sent needs no release.
//
// A repeated write that finds its own value has written nothing. The store must still wait for whatever makes
// that value durable, such as a replica, before it answers.
//
// # A move
//
// While the store is changed, a process that has both stores runs beside some that have only the
// previous one, or beside some that have only the new one. So it must keep out both kinds. Its lease
// has a hold in each store, with one nonce, and 1 to 8 are true of each hold. One backend.Store
// that wrapped both stores would not do: it could not answer a write that only one of them had applied.
//
//  9. A key is claimed in the previous store and then in the new, and is won only in both.
//  10. Work is cancelled when either of its holds is lost.
//  11. A record goes to the new store first. It then goes to the previous one, unless a successor has
//     the key in the new. A replay copies nothing.
//
// Most of the code simply loops over the holds. What is particular to a move is in move.go.
//
// # Why there is one holder
//
// Create succeeds only if no live record stands. So a successor wins only after the holder's
// claim was deleted or has expired. By 3, only the holder can delete the claim, and it cancels its
// work before it does. By 2, the claim expires no sooner than the furthest horizon, and by 4
// the work is cancelled before that. The tenth is for the work to notice, and for clocks that
// run at different rates. Clocks need not agree on the time.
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
// # Pauses
//
// A failed store call is retried until the Guard's timeout, with pauses from 10 to 500 ms. A try that gets no
// answer is given up after a third of the timeout.
//
// A caller that waits for another's work polls the store: every 25 to 50 ms in its first second, and every 100 to
// 200 ms after four. The pauses are long from the start if the store is slow, or many keys are waited for (wait.go).
//
// # Locks
//
// Lease.mu, idleKeepers.mu and watches.mu are each taken alone, but for noteRecordSent, which the
// queue calls under its own lock. None is held while a store, an observer or a logger is called.
package lease

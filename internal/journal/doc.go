// Package journal keeps the steps of a resumable call or a task in a record that
// outlives the lease. Whoever holds the lease next goes on from there.
//
// A resumable call has a record just for its steps (open.go). A task keeps them in its one record, which package
// task takes over and hands in as a [Frame]. Invariants 4 and 7 are only of the first kind.
//
// It does not make a step's effect happen once. A step that is begun and not finished may
// have had its effect, and the journal can only say so to the next attempt.
//
// # Invariants
//
//  1. Each value holds its writer's nonce and a count of that writer's writes, and each write
//     names the exact value that it replaces. So a write that is repeated or late does nothing.
//     No two values have the same head, which holds the nonce and the count, so a patch names a value by its head.
//  2. A holder takes over with three calls: it reads the journal, confirms its claim, and swaps
//     what it read. A stale holder that has read its successor's value fails to confirm, and one that
//     read before that value was written fails to swap. So it can neither write nor take the journal back.
//  3. A step runs only after the store has it as begun, and if the lease was still good when
//     that answer came. So every later holder knows of it.
//  4. The fingerprint never changes. The journal is removed once the outcome is recorded, or by
//     its creator if the work has returned without asking for a step or a step's key.
//  5. After a write has failed, no further step of the attempt runs.
//  6. During a move each store has a copy, and a write counts once it is in both. It goes to the new
//     store first, and a removal goes there last. A holder takes over the merge of the two copies.
//  7. The journal outlasts its holder's claim by the retention. Its TTL covers MaxRun, and a holder
//     that may keep its claim for longer refreshes it.
//
// If a process with only one store finishes a call during a move, the journal stays in the other store. It then
// outlasts the record by up to MaxRun and a lease.
//
// A store that takes patches is sent only the steps that have changed, in whichever order they finish (copy.go). Any other is sent
// the old and the new value whole. So is a small value, for which a patch saves nothing.
//
// Concurrent steps share writes: only one write is in flight at a time, and it carries all changes so far.
// Journal.mu is not held while the store is called.
package journal

package postgres

import (
	"strconv"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/dedup/dedup/backend/internal/compare"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/pgsafe"
	"github.com/dedup/dedup/internal/standby"
)

// A round is one transaction, in one round trip. It reads every key, and then makes each
// call's write if its condition holds. A call that did not write is answered from the read.
//
// The first round leaves out the read for a Swap or a Delete, since nearly all of those come from the key's holder and
// succeed. One that does not goes into a second round. So does a read that finds an expired row.
type round struct {
	ops         []*storekit.Op // sorted by key
	lockTimeout time.Duration  // 0 for none
	readsAll    bool           // this is not the first round
	flush       bool           // write a scratch row, so that the commit waits for the standby even if no call writes

	// These are the results, by key.
	found map[string]row
	acted map[string]action
}

// A row is what the read found.
type row struct {
	value    []byte
	expired  bool
	evidence standby.Evidence
}

// An action is the result of a call whose condition held: a write, or a Fence.
type action struct {
	fence    uint64
	evidence standby.Evidence
}

// statements returns the round's transaction.
func (r *round) statements() *pgx.Batch {
	r.found = map[string]row{}
	r.acted = make(map[string]action, len(r.ops))
	lockTimeout := strconv.FormatInt(r.lockTimeout.Milliseconds(), 10)
	b := &pgx.Batch{}
	b.Queue(begin)
	if r.isLone() {
		b.Queue(configure, lockTimeout)
		r.queueLone(b, r.ops[0])
	} else {
		b.Queue(configureBatch, lockTimeout)
		r.queueBatch(b)
	}
	b.Queue("COMMIT")
	return b
}

// largeGrowth is by how many bytes a Swap must grow its value to be read in the first round all the same. Such
// a Swap is mostly a result in place of a claim, and misses after a renewal. To send it again would cost more than the read.
const largeGrowth = 1 << 10

func (r *round) reads(op *storekit.Op) bool {
	isSwapOrDelete := op.Kind == storekit.Swap || op.Kind == storekit.Delete
	return r.readsAll || !isSwapOrDelete || len(op.Value)-len(op.Old) >= largeGrowth
}

// readsApart reports whether op needs statements that only read. A Create's statement reads by itself.
func (r *round) readsApart(op *storekit.Op) bool { return op.Kind != storekit.Create && r.reads(op) }

func (r *round) scanRows(rows pgx.Rows) error {
	var (
		key   string
		found row
	)
	_, err := pgx.ForEachRow(rows, []any{&key, &found.value, &found.expired, (*string)(&found.evidence)}, func() error {
		r.found[key] = found
		return nil
	})
	return err
}

func (r *round) scanActions(rows pgx.Rows) error {
	var (
		key   string
		acted action
	)
	_, err := pgx.ForEachRow(rows, []any{&key, &acted.fence, (*string)(&acted.evidence)}, func() error {
		r.acted[key] = acted
		return nil
	})
	return err
}

func (r *round) scanCreates(rows pgx.Rows) error {
	var (
		key       string
		found     row
		isCreated bool
	)
	_, err := pgx.ForEachRow(rows, []any{&key, &found.value, &isCreated, (*string)(&found.evidence)}, func() error {
		if isCreated {
			r.acted[key] = action{evidence: found.evidence}
		} else {
			r.found[key] = found
		}
		return nil
	})
	return err
}

// setAnswers answers the calls that it can after the commit, and returns the next round for the others.
// It gives no answer that a failover to the synchronous standby could undo.
func (r *round) setAnswers(replicated *standby.Horizon) *round {
	next := &round{lockTimeout: r.lockTimeout, readsAll: true}
	commitWaited := r.flush || len(r.acted) > 0 // for the standby, if there is one
	for _, op := range r.ops {
		found := r.found[op.Key]
		acted, didAct := r.acted[op.Key]
		shouldHaveActed := op.Kind != storekit.Get && compare.Matches(op, found.value)
		switch {
		case didAct:
			replicated.Advance(acted.evidence)
			op.Current = op.Value
			op.Fence = acted.fence
			op.Err = nil
		case !r.reads(op) || found.expired || shouldHaveActed:
			// There was no read, or the row has expired and must be deleted first, or it changed after the read.
			next.ops = append(next.ops, op)
		case !commitWaited && !replicated.Covers(found.evidence):
			// The standby may lack the row. A flush alone would not do, since the next round may go to another server.
			next.flush = true
			next.ops = append(next.ops, op)
		default:
			if commitWaited {
				replicated.Advance(found.evidence)
			}
			op.Current = compare.AnswerOf(op, found.value)
			op.Err = nil
		}
	}
	return next
}

// millis rounds up, because a record must never expire early.
func millis(ttl time.Duration) int64 { return int64((ttl-1)/time.Millisecond) + 1 }

// These parts are in both forms of a round.
const (
	// The session's default may be stricter. One concurrent write would then fail a whole batch. Serializable reads would
	// also fill the server's table of predicate locks while any older transaction is open, which fails the user's queries too.
	begin = `BEGIN ISOLATION LEVEL READ COMMITTED`

	// The settings last for the transaction, so a pooler passes none on. client_min_messages makes the server report a cancelled
	// wait for the standby. Without enable_seqscan, a plan that was cached while the table was small would go on scanning it.
	// They need a statement of their own, since a statement is planned before it runs.
	configure = `SELECT set_config('lock_timeout', $1, true), set_config('client_min_messages', 'warning', true),
		set_config('enable_seqscan', 'off', true), ` + pgsafe.RaiseCommit

	// A read-only server, whose rows may be stale, refuses this. On any other it does nothing.
	requireWritable = `DELETE FROM dedup_records WHERE false`
)

var (
	readWhere = `WITH writable AS (` + requireWritable + `)
		SELECT key, value, expires_at <= clock_timestamp(), ` + standby.Select("xmin") + ` FROM dedup_records WHERE `

	// swapped ends a Swap's statement with a row for scanActions.
	swapped = ` RETURNING r.key, 0, ` + standby.Select("r.xmin")
)

// createStatement returns the statement that reads the live rows which match isKey, as "live", and inserts the rows of
// selectNew. It replaces an expired row. Its rows are for scanCreates.
//
// selectNew must leave out the live keys. A conflict locks the row, which is a write, and would cost each duplicate a flush to disk.
func createStatement(isKey, selectNew string) string {
	return `WITH live AS (SELECT key, value, false AS is_created, xmin FROM dedup_records WHERE ` + isKey + ` AND expires_at > clock_timestamp()),
		created AS (INSERT INTO dedup_records AS r (key, value, expires_at) ` + selectNew + `
			ON CONFLICT (key) DO UPDATE SET value = excluded.value, expires_at = excluded.expires_at WHERE r.expires_at <= clock_timestamp()
			RETURNING key, NULL::bytea, true, xmin)
		SELECT key, value, is_created, ` + standby.Select("xmin") + ` FROM (TABLE live UNION ALL TABLE created) AS answers`
}

// expiryOf returns the expression for a write's expiry, given those for the results of millis and positionOf.
func expiryOf(ttl, position string) string {
	return `coalesce(` + position + `, clock_timestamp() + ` + ttl + ` * interval '1 millisecond')`
}

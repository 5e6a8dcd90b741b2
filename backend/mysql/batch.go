package mysql

import (
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"

	"github.com/dedup/dedup/backend/internal/compare"
	"github.com/dedup/dedup/backend/storekit"
)

// A batch is the calls of one transaction, in the order of their keys. The transaction
//
//  1. gives every key a row, and locks it; a Create whose key is free writes its record here,
//  2. reads those rows,
//  3. writes for each Swap and Delete whose old value stands, and
//  4. increments the counters for the fences.
//
// Since the rows stay locked, the read shows what each call has done. No answer depends on counts of
// affected rows, which depend on the driver's settings and do not say which rows they were.
//
// A row whose value is NULL holds no record, and has expired. The purger deletes it.
type batch []*storekit.Op

// A key counts as absent only once its expired record has been overwritten. If the record stayed, a Swap
// that began just before the expiry could revive it. expires_at is assigned last, because MySQL
// evaluates assignments in order, and the first must see the old expiry.
const replaceIfExpired = ` ON DUPLICATE KEY UPDATE
	value = IF(expires_at <= ` + now + `, VALUES(value), value),
	expires_at = IF(expires_at <= ` + now + `, VALUES(expires_at), expires_at)`

// recordsByKey forces the index. Otherwise the server may scan a table that it believes to be small, and wait for every locked row.
const recordsByKey = `dedup_records FORCE INDEX (PRIMARY)`

func (b batch) statements() []string {
	statements := []string{b.lock(), b.read()}
	if changes := b.only(storekit.Swap, storekit.Delete); changes != nil {
		statements = append(statements, changes.change())
	}
	if fences := b.only(storekit.Fence); fences != nil {
		statements = append(statements, fenceStatements(fences)...)
	}
	return statements
}

func (b batch) lock() string {
	return insertRows + scratchRow() + "," + joinEach(b, ",", rowOf) + replaceIfExpired
}

const insertRows = `INSERT INTO dedup_records (record_key, value, expires_at) VALUES `

// rowOf is the row that a call gives its key if that has none.
func rowOf(op *storekit.Op) string {
	if op.Kind != storekit.Create {
		return row(keyLiteral(op.Key), "NULL", longAgo)
	}
	return row(keyLiteral(op.Key), bytesLiteral(op.Value), expiryLiteral(op))
}

func row(key, value, expiry string) string { return "(" + key + "," + value + "," + expiry + ")" }

// scratchRow makes every transaction write, so that its commit waits for the disk and for a semi-synchronous replica.
//
// The server can show a row before the disk or the replica has it, so a crash or a failover could undo an answer that
// was only read. Logs are written in order, so this commit's wait also covers all the rows that it has read.
// The scratch row's key is not a valid store key, and each connection has its own.
func scratchRow() string {
	var nonce [8]byte
	rand.Read(nonce[:])
	return row("CONCAT(_binary'-',CONNECTION_ID())", bytesLiteral(nonce[:]), longAgo)
}

// read uses FOR UPDATE although it holds the locks already, so that neither a query cache nor a proxy's replica answers it.
func (b batch) read() string {
	return `SELECT record_key, ` + b.partOfValue(answeringPart) + ` FROM ` + recordsByKey + ` WHERE ` + b.hasKey() + ` FOR UPDATE`
}

// change applies Swaps and Deletes. A Delete has no value and no TTL, so it leaves a row that holds no record.
func (b batch) change() string {
	return `UPDATE ` + recordsByKey +
		` SET value = ` + b.byKey(newValue) +
		`, expires_at = ` + b.byKey(expiryLiteral) +
		` WHERE ` + b.hasKey() + ` AND ` + b.partOfValue(comparedPart) + ` = ` + b.byKey(func(op *storekit.Op) string { return bytesLiteral(op.Old) })
}

// partOfValue is byKey for an expression that is the whole value unless the call has a patch.
func (b batch) partOfValue(part func(*storekit.Op) string) string {
	if !slices.ContainsFunc(b, hasPatch) {
		return "value"
	}
	return b.byKey(part)
}

// hasKey is the condition that a row belongs to one of the calls.
func (b batch) hasKey() string {
	return "record_key IN (" + joinEach(b, ",", func(op *storekit.Op) string { return keyLiteral(op.Key) }) + ")"
}

// byKey is the expression that gives each row the literal of its call.
func (b batch) byKey(literal func(*storekit.Op) string) string {
	return "CASE record_key " + joinEach(b, " ", func(op *storekit.Op) string {
		return "WHEN " + keyLiteral(op.Key) + " THEN " + literal(op)
	}) + " END"
}

func (b batch) only(kinds ...storekit.Kind) (some batch) {
	for _, op := range b {
		if slices.Contains(kinds, op.Kind) {
			some = append(some, op)
		}
	}
	return some
}

// setAnswers answers the calls after the commit. The first result has the rows that were read, and the last has any fences.
func (b batch) setAnswers(results []result) error {
	if len(results) == 0 {
		return errors.New("the server did not answer the read")
	}
	records, fences := results[0], results[len(results)-1]
	for _, op := range b {
		found, hasRow := records[op.Key]
		if !hasRow {
			return errors.New("a row that was just written is missing; has dedup_records been altered?")
		}
		switch {
		case op.Old == nil || !compare.Matches(op, found):
			op.Current = compare.AnswerOf(op, found)
		case op.Kind == storekit.Fence:
			fence, err := fenceOf(op, fences)
			if err != nil {
				return err
			}
			op.Fence = fence
		default:
			op.Current = op.Value
		}
		op.Err = nil
	}
	return nil
}

// A fence comes from a counter that commits with its batch, so the fence is as durable as the record.
// AUTO_INCREMENT would not do, since a server can give out the number of a deleted row again.
//
// A counter stays locked until the commit. With a single counter all processes would take turns,
// so the keys are spread over fenceSlots counters. That number is part of the stored format.
const fenceSlots = 1024

// A counter is never set below unixMicros, so fences go on rising even after a failover or a restore has lost increments.
const unixMicros = `TIMESTAMPDIFF(MICROSECOND, '1970-01-01', ` + now + `)`

func slotOf(op *storekit.Op) int { return int(crc32.ChecksumIEEE([]byte(op.Key)) % fenceSlots) }

// fenceStatements returns the statements that increment and then read the counters of ops. The lock on a call's record
// keeps the key's next holder from getting its fence first. Different keys may get the same fence.
func fenceStatements(ops []*storekit.Op) []string {
	slots := make([]int, len(ops))
	for i, op := range ops {
		slots[i] = slotOf(op)
	}
	slices.Sort(slots) // so that all batches lock the counters in the same order
	slots = slices.Compact(slots)
	rows := joinEach(slots, ",", func(slot int) string { return fmt.Sprintf("(%d,%s)", slot, unixMicros) })
	return []string{
		`INSERT INTO dedup_fences (slot, fence) VALUES ` + rows + ` ON DUPLICATE KEY UPDATE fence = GREATEST(fence + 1, ` + unixMicros + `)`,
		`SELECT slot, fence FROM dedup_fences FORCE INDEX (PRIMARY) WHERE slot IN (` + joinEach(slots, ",", strconv.Itoa) + `) FOR UPDATE`,
	}
}

func fenceOf(op *storekit.Op, counters result) (uint64, error) {
	fence, err := strconv.ParseUint(string(counters[strconv.Itoa(slotOf(op))]), 10, 64)
	if err != nil {
		return 0, fmt.Errorf("reading dedup_fences: %w", err)
	}
	return fence, nil
}

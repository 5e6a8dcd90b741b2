package recent

import (
	"bytes"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/record"
)

// This file keeps the open tasks in the log up to date. Any other record that is restored can only keep work from running, but an
// open task makes Resume run it. Another process may have closed the task and exited since this one wrote it. So the store asks the
// server about its open tasks all the time, and a task is restored only if it was confirmed to be open shortly before the loss.

const (
	// maxUnconfirmed is how long before a server was last seen a task must have been confirmed. Usually that takes
	// half a second, but a log that is full of open tasks needs some seconds to go through them all.
	maxUnconfirmed = 10 * time.Second
	// maxUnseen is how long ago a task may have been confirmed at all. A process that cannot reach its server does not know
	// whether others can. The limit leaves time for a restart.
	maxUnseen = 5 * time.Minute
)

// OpenTasks returns the keys of up to limit open tasks on a server that have not been confirmed since the given time.
// Those that have waited longest come first.
func (l *Log) OpenTasks(server Server, since time.Time, limit int) (keys []string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for next := l.open.first; next != nil && len(keys) < limit; {
		w := next
		next = w.next
		switch {
		case l.isKnownAbsent(w):
			l.remove(w)
		case w.server == server && w.confirmedAt < since.Sub(l.began):
			keys = append(keys, w.key)
		}
	}
	return keys
}

// FoundListed notes that key is in its list.
func (l *Log) FoundListed(trip Trip, key string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	known, sent := l.openTask(trip, key), trip.Sent.Sub(l.began)
	// Within a retention, the task cannot have been closed, have expired, and have left its key to another.
	if known != nil && sent-known.confirmedAt < record.RetentionOfTask(known.value()) {
		l.confirm(known, sent)
	}
}

// FoundUnlisted notes that key is not in its list.
func (l *Log) FoundUnlisted(trip Trip, key string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if known := l.openTask(trip, key); known != nil {
		l.noteAbsence(trip, known)
	}
}

// Found notes that key holds a value which this trip did not write. If the log has an open task for the key,
// a later value takes its place. So a task that was closed elsewhere is restored as closed, also over a snapshot.
func (l *Log) Found(trip Trip, key string, value []byte) {
	if _, namesList := backend.ListOf(key); !namesList {
		return // a duplicate of any other call need not take the lock
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	known, sent := l.openTask(trip, key), trip.Sent.Sub(l.began)
	switch {
	case known == nil || record.Follows(known.value(), value):
	case bytes.Equal(known.value(), value):
		l.confirm(known, sent)
	case record.Follows(value, known.value()):
		l.add(l.successorOf(known, trip, value))
	case known.answered < sent: // the key has passed to another task
		l.remove(known)
	}
}

// successorOf returns the write for a later value of an open task, which another process has written.
func (l *Log) successorOf(known *write, trip Trip, value []byte) *write {
	ttl := backend.Forever
	if !record.IsOpenTask(value) {
		ttl = record.RetentionOfTask(value)
	}
	w := l.newWrite(trip, known.key, value, ttl)
	w.earliestExpiry = expiryOf(known.confirmedAt, ttl) // the value may have been written at any time since then
	return w
}

// openTask returns the open task that the trip's server has for key, or nil. It needs the log's lock.
func (l *Log) openTask(trip Trip, key string) *write {
	known := l.writes[key]
	if known == nil || !known.isOpenTask || known.server != trip.Server {
		return nil
	}
	return known
}

// confirm notes that a task was open at the given time or later. It needs the log's lock.
func (l *Log) confirm(w *write, at time.Duration) {
	if at <= max(w.confirmedAt, w.absentAt) {
		return
	}
	w.confirmedAt = at
	w.absentAt = 0
	l.open.remove(w)
	l.open.push(w)
}

// mayHaveBeenClosed reports whether an open task was last confirmed too long ago to be restored. It needs the log's lock.
func (l *Log) mayHaveBeenClosed(w *write, now time.Duration) bool {
	if l.holdsClaim(w.key, now) {
		return false // only the holder of its claim closes a task
	}
	// After a retention, a closed task is gone from the server and from the log of the process that closed it.
	limit := min(maxUnseen, record.RetentionOfTask(w.value()))
	return l.aliveAt[w.server]-w.confirmedAt > maxUnconfirmed || now-w.confirmedAt > limit
}

// Package recent remembers the latest write that this process has made to each key, so that
// the write can be made again on a server that has lost it.
//
// A server that restarts or is replaced keeps a prefix of its history: nothing, a snapshot, or
// what had reached its log or its replica. So if one write has survived, then so have all writes that
// were acknowledged before it was sent. Those are not restored even if their keys are absent, since
// another process may have deleted them on purpose.
package recent

import (
	"bytes"
	"cmp"
	"sync"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/patch"
	"github.com/dedup/dedup/internal/record"
)

const (
	// maxAge is the default retention.
	maxAge = 24 * time.Hour
	// briefTTL separates claims and locks from long-lived records, such as results.
	briefTTL = 10 * time.Minute
	// overhead is what a write takes beside its key and value: its struct, and its share of the map.
	overhead = 232
	// pieceOverhead is the size of a slice.
	pieceOverhead = 24
)

// A Server names one incarnation of a server: from its start or promotion until its end. No Server is 0.
type Server uint64

// A Trip is the round trip in which a server has answered.
type Trip struct {
	Server         Server
	Sent, Answered time.Time
}

// A Log holds writes, and drops the oldest when it is full. It is safe for concurrent use.
type Log struct {
	limit int
	began time.Time // the writes' times count from here

	mu     sync.Mutex
	writes map[string]*write
	// aliveAt has the last time at which each server was seen. A later trip may have reached its successor.
	aliveAt map[Server]time.Duration
	// Writes are dropped only from the front of a queue. With a queue of their own, expired locks get there soon,
	// and take no room from results.
	brief, lasting queue
	// open has the open tasks, in the order in which they were last confirmed.
	open queue
}

// A write is the latest one to its key. Its key and value never change.
type write struct {
	key string
	// The value is in pieces until somebody needs it whole, which for most steps nobody does. See write.value.
	whole  []byte
	pieces patch.Pieces
	size   int // of the memory that the write takes

	server         Server
	sent, answered time.Duration
	// The record stands at least until earliestExpiry, and has expired by latestExpiry.
	earliestExpiry, latestExpiry time.Duration
	absentAt                     time.Duration // when the server answered that the key has no record, if it has
	deleted                      bool          // this process has tried to delete the value
	// marksPrefix is set if the server applied the write between sent and answered, and at no other time.
	// Only then does its survival prove that of earlier writes.
	marksPrefix bool

	isOpenTask  bool
	confirmedAt time.Duration // when the latest request was sent that showed the task to be open

	queue      *queue // nil once it has left the log
	prev, next *write
}

// value needs the log's lock.
func (w *write) value() []byte {
	if w.pieces != nil {
		w.whole, w.pieces = w.pieces.Join(), nil
	}
	return w.whole
}

// NewLog returns a log that takes up to limit bytes.
func NewLog(limit int) *Log {
	return &Log{limit: limit, began: time.Now(), writes: map[string]*write{}, aliveAt: map[Server]time.Duration{}}
}

// Wrote notes that key holds value. applied is false if the trip only found the value, which an earlier try had written.
func (l *Log) Wrote(trip Trip, key string, value []byte, ttl time.Duration, applied bool) {
	if record.IsRestorable(value) {
		l.note(l.newWrite(trip, key, value, ttl), value, applied)
	}
}

// WrotePieces is [Log.Wrote] for a value in pieces, which it keeps without copying them.
func (l *Log) WrotePieces(trip Trip, key string, pieces patch.Pieces, ttl time.Duration, applied bool) {
	head := pieces.Head()
	if !record.IsRestorable(head) {
		return
	}
	w := l.newWrite(trip, key, nil, ttl)
	w.pieces = pieces
	w.size += pieces.Size() + cap(pieces)*pieceOverhead
	w.isOpenTask = record.IsTask(head) && ttl == backend.Forever
	l.note(w, head, applied)
}

// note adds a write of this process, whose value starts with head.
func (l *Log) note(w *write, head []byte, applied bool) {
	w.marksPrefix = applied && record.HasOneWriter(head)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.add(w)
}

func (l *Log) newWrite(trip Trip, key string, value []byte, ttl time.Duration) *write {
	sent, answered := trip.Sent.Sub(l.began), trip.Answered.Sub(l.began)
	return &write{
		key: key, whole: bytes.Clone(value), size: len(key) + len(value) + overhead, server: trip.Server,
		sent: sent, answered: answered, earliestExpiry: expiryOf(sent, ttl), latestExpiry: expiryOf(answered, ttl),
		isOpenTask: record.IsOpenTask(value), confirmedAt: sent,
	}
}

// expiryOf returns written + ttl, or Forever where that would overflow.
func expiryOf(written, ttl time.Duration) time.Duration {
	if written > backend.Forever-ttl {
		return backend.Forever
	}
	return written + ttl
}

// ttlAt returns the TTL with which to write w again.
func (w *write) ttlAt(now time.Duration) time.Duration {
	if w.latestExpiry == backend.Forever {
		return backend.Forever
	}
	return w.latestExpiry - now
}

// add makes w the write of its key, unless the log has a later one. It needs the log's lock.
func (l *Log) add(w *write) {
	if known := l.writes[w.key]; known != nil {
		if known.supersedes(w) {
			return
		}
		known.queue.remove(known) // its place in the map goes to w
	}
	if w.size > l.limit {
		delete(l.writes, w.key)
		return
	}
	l.writes[w.key] = w
	switch {
	case w.isOpenTask:
		l.open.push(w)
	case w.ttlAt(w.answered) <= briefTTL:
		l.brief.push(w)
	default:
		l.lasting.push(w)
	}
	l.trim(w.answered)
}

// supersedes reports whether the server applied w after other, although the answer to other has arrived later.
func (w *write) supersedes(other *write) bool {
	if w.deleted {
		return w.isDeletionOf(other.value())
	}
	return w.answered >= other.sent && record.Follows(w.value(), other.value())
}

// isDeletionOf reports whether deleting w also deletes value. The release of a claim covers each of its renewals.
func (w *write) isDeletionOf(value []byte) bool {
	return bytes.Equal(w.value(), value) || record.SameHolder(w.value(), value)
}

// Deleting notes a Delete before it is sent. Even if the reply is lost, the key may
// pass to another holder, and a restoration must not take it back.
func (l *Log) Deleting(key string, old []byte) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if known := l.writes[key]; known != nil && known.isDeletionOf(old) {
		known.deleted = true
		known.marksPrefix = false
	}
}

// FoundAbsent notes that key has no record, as after another process has forgotten it.
func (l *Log) FoundAbsent(trip Trip, key string) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if known := l.writes[key]; known != nil {
		l.noteAbsence(trip, known)
	}
}

// noteAbsence ignores a trip that may be older than w, or went to another server. It needs the log's lock.
func (l *Log) noteAbsence(trip Trip, w *write) {
	if w.server == trip.Server && w.answered < trip.Sent.Sub(l.began) {
		w.absentAt = cmp.Or(w.absentAt, trip.Answered.Sub(l.began))
	}
}

// isKnownAbsent reports whether w's own server has lacked it, and not a successor that nobody had noticed. It needs the log's lock.
func (l *Log) isKnownAbsent(w *write) bool {
	return w.absentAt != 0 && w.absentAt < l.aliveAt[w.server]
}

// holdsClaim reports whether this process is running the work that writes key. It needs the log's lock.
func (l *Log) holdsClaim(key string, now time.Duration) bool {
	claim := l.writes[record.WorkKeyOf(key)]
	return claim != nil && !claim.deleted && now < claim.earliestExpiry && record.IsClaim(claim.value())
}

// WasAlive notes that a server has answered a request that was sent at the given time.
func (l *Log) WasAlive(server Server, asked time.Time) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.aliveAt[server] = asked.Sub(l.began)
}

// Trim drops the oldest writes that have expired or are too old.
func (l *Log) Trim() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.trim(time.Since(l.began))
}

func (l *Log) trim(now time.Duration) {
	for _, q := range [...]*queue{&l.brief, &l.lasting} {
		for q.first != nil && (q.first.latestExpiry < now || q.first.answered+maxAge < now) {
			l.remove(q.first)
		}
	}
	for l.open.first != nil && l.open.first.confirmedAt+maxAge < now {
		l.remove(l.open.first)
	}
	for l.brief.size+l.lasting.size+l.open.size > l.limit {
		l.remove(l.nextToDrop())
	}
}

// nextToDrop returns the write that a full log gives up. Open tasks do not grow old, so
// they may keep only half of the room when other writes need it.
func (l *Log) nextToDrop() *write {
	if l.open.size > l.limit/2 {
		return l.open.first
	}
	if l.brief.first == nil || l.lasting.first != nil && l.lasting.first.answered < l.brief.first.answered {
		return l.lasting.first
	}
	return l.brief.first
}

func (l *Log) remove(w *write) {
	w.queue.remove(w)
	delete(l.writes, w.key)
}

// A queue links writes from the oldest to the newest. container/list would allocate once more for each.
type queue struct {
	first, last *write
	size        int // of its writes together
}

func (q *queue) push(w *write) {
	q.size += w.size
	w.queue = q
	w.prev = q.last
	if q.last == nil {
		q.first = w
	} else {
		q.last.next = w
	}
	q.last = w
}

func (q *queue) remove(w *write) {
	q.size -= w.size
	if w.prev == nil {
		q.first = w.next
	} else {
		w.prev.next = w.next
	}
	if w.next == nil {
		q.last = w.prev
	} else {
		w.next.prev = w.prev
	}
	w.queue, w.prev, w.next = nil, nil, nil
}

package journal

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/dedup/dedup/internal/lease"
	"github.com/dedup/dedup/internal/patch"
	"github.com/dedup/dedup/internal/record"
)

// ErrGone means that a write has not found this attempt's record, although its claim still stands.
var ErrGone = lease.Unavailable(errors.New("the store has lost this call's steps"))

var errEnded = fmt.Errorf("%w: the attempt has ended", lease.ErrLost)

const maxFront = 3

// A Frame is the record that holds the steps.
type Frame interface {
	// AppendFront appends what comes before the steps, in up to maxFront pieces. The first is the
	// head, which must hold the count of writes and a nonce of this attempt (invariant 1).
	AppendFront(pieces patch.Pieces, writes uint64) patch.Pieces
	// HasSteps reports whether the steps follow, which in a closed task they do not.
	HasSteps() bool
	// Owns reports whether this attempt has written a value, and may write over it.
	Owns(value []byte) bool
}

// A Takeover describes a record that an attempt has just made its own (invariant 2).
type Takeover struct {
	Lease  *lease.Lease
	Stores []*lease.Store // with the previous store first
	Key    string         // as stored
	TTL    time.Duration
	SentAt time.Time // no later than the write that took the record over

	Frame    Frame
	Reserved int // the bytes that the frame takes from the room for results

	Writes uint64 // the highest count that the attempt has sent

	// These are what stands in each store.
	Value []byte
	Steps []record.Step
}

// A Journal is one attempt's hold on the steps of a call. It is safe for concurrent use.
type Journal struct {
	lease     *lease.Lease
	reserved  int
	isCreator bool // no earlier attempt had left a journal

	// writeLock is a channel so that the wait for it can be cancelled. It guards the fields below it.
	writeLock chan struct{}
	frame     Frame // nil after End
	ttl       time.Duration
	copies    []*storedCopy // one for each store, in the order of a write (invariant 6)
	writes    uint64
	saved     uint64    // how many of the changes the store is known to have
	writtenAt time.Time // when the last write began that reached every copy

	mu      sync.Mutex
	steps   entries
	changes uint64 // counts the changes to steps
	used    bool   // the work has asked for a step or a step's key
	failure error  // why no further step may run
}

// New returns the journal of the attempt that has made t.
func New(t Takeover) *Journal {
	j := &Journal{
		lease: t.Lease, reserved: t.Reserved, steps: newEntries(t.Steps, t.Reserved),
		writeLock: make(chan struct{}, 1), frame: t.Frame, ttl: t.TTL, writes: t.Writes, writtenAt: t.SentAt,
	}
	pieces, _ := j.snapshot()
	standing := versionOf(t.Value, pieces)
	for _, store := range slices.Backward(t.Stores) {
		j.copies = append(j.copies, &storedCopy{store, t.Key, standing})
	}
	return j
}

// withWriteLock runs write while no other write runs.
func (j *Journal) withWriteLock(ctx context.Context, write func() error) error {
	select {
	case j.writeLock <- struct{}{}:
		defer func() { <-j.writeLock }()
		return write()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// save returns once the store has that many changes. A write by a concurrent step may have seen to that already.
func (j *Journal) save(ctx context.Context, changes uint64) error {
	return j.withWriteLock(ctx, func() error {
		if j.saved >= changes {
			return nil
		}
		return j.write(ctx)
	})
}

// write stores all changes so far. It needs the write lock.
func (j *Journal) write(ctx context.Context) error {
	if j.frame == nil {
		return errEnded
	}
	began := time.Now()
	j.writes++
	pieces, changes := j.snapshot()
	next := version{pieces: pieces}
	for _, c := range j.copies {
		if err := j.replace(ctx, c, &next); err != nil {
			return err
		}
	}
	j.saved = changes
	j.writtenAt = began
	return nil
}

func (j *Journal) replace(ctx context.Context, c *storedCopy, next *version) error {
	for {
		op := c.swapTo(next, j.ttl)
		current, err := c.store.Continue(ctx, op)
		if err != nil {
			return err
		}
		if bytes.Equal(current, op.Value) {
			c.standing = *next
			return nil
		}
		if !j.frame.Owns(current) {
			// Most likely the key has passed to another holder, and then Confirm cancels the work. If our claim
			// still stands, as after the eviction of the journal, it must go on keeping duplicates out.
			return cmp.Or(j.lease.Confirm(ctx), ErrGone)
		}
		c.standing = versionOf(current, next.pieces) // This is from an earlier write, whose answer did not come.
	}
}

// snapshot returns the value to store, and how many changes it has. It needs the write lock.
func (j *Journal) snapshot() (pieces patch.Pieces, changes uint64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	var steps []*step
	if j.frame.HasSteps() {
		steps = j.steps.inOrder
	}
	pieces = j.frame.AppendFront(make(patch.Pieces, 0, maxFront+len(steps)), j.writes)
	for _, s := range steps {
		pieces = append(pieces, s.encoded)
	}
	return pieces, j.changes
}

// Refresh writes the journal again if its last write is older than maxAge, which restarts its TTL.
// It does nothing while another write is in flight, since that has the same effect.
func (j *Journal) Refresh(ctx context.Context, maxAge time.Duration) error {
	select {
	case j.writeLock <- struct{}{}:
		defer func() { <-j.writeLock }()
	default:
		return nil
	}
	if time.Since(j.writtenAt) < maxAge {
		return nil
	}
	return j.write(ctx)
}

// End makes the attempt's last write, in another frame and with another TTL. It does so also if ctx has ended.
// A goroutine that the work has left behind can store no step afterwards.
func (j *Journal) End(ctx context.Context, frame Frame, ttl time.Duration) error {
	ctx = context.WithoutCancel(ctx)
	return j.withWriteLock(ctx, func() error {
		j.stop(errEnded)
		j.frame = frame
		j.ttl = ttl
		err := j.write(ctx)
		j.frame = nil
		return err
	})
}

// stop lets no further step run.
func (j *Journal) stop(cause error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.failure = cause
}

// Remove deletes the journal, unless another call has taken it over. It is for a call whose outcome is recorded.
func (j *Journal) Remove(ctx context.Context) error {
	return j.withWriteLock(ctx, func() error {
		for _, c := range slices.Backward(j.copies) {
			gone, err := j.remove(ctx, c)
			if !gone {
				return err
			}
		}
		return nil
	})
}

func (j *Journal) remove(ctx context.Context, c *storedCopy) (gone bool, err error) {
	for {
		current, err := c.store.Continue(ctx, c.deletion())
		if err != nil || !j.frame.Owns(current) {
			return err == nil && current == nil, err
		}
		pieces, _ := j.snapshot()
		c.standing = versionOf(current, pieces)
	}
}

// RemoveIfUnused is for work that has returned an error. If nothing can have come of any
// attempt, it frees the key for a request with another fingerprint (invariant 4).
func (j *Journal) RemoveIfUnused(ctx context.Context) error {
	j.mu.Lock()
	unused := j.isCreator && !j.used
	if unused {
		j.failure = lease.ErrLost // A goroutine that the work has left behind must begin no step now.
	}
	j.mu.Unlock()
	if !unused {
		return nil
	}
	return j.Remove(ctx)
}

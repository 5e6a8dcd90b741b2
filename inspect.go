package dedup

import "context"

// A Status is where the key of a [Do] or [Guard.Once] stands.
type Status string

// The statuses of a key.
const (
	StatusAbsent  Status = "absent"  // the next call runs the work
	StatusRunning Status = "running" // claimed, by a process that may have died
	StatusDone    Status = "done"    // the next call is a replay
)

// Inspect returns the status of the key of a [Do] or [Guard.Once].
func (g *Guard) Inspect(ctx context.Context, key string) (status Status, err error) {
	err = g.call(ctx, OpInspect, func() (err error) {
		status, _, err = g.inspect(ctx, key)
		return err
	})
	return status, err
}

// Forget removes the record of a [Do] or [Guard.Once], so that the next call runs
// the work again. It returns [ErrInFlight] while the work runs, and nil if there
// is no record.
func (g *Guard) Forget(ctx context.Context, key string) error {
	return g.call(ctx, OpForget, func() error {
		status, value, err := g.inspect(ctx, key)
		if status == StatusRunning {
			return ErrInFlight
		}
		if status != StatusDone {
			return err
		}
		// Whatever stands afterwards is a later run's, and is left alone.
		_, err = g.roundTrip(ctx, func(ctx context.Context) ([]byte, error) {
			return g.store.Delete(ctx, g.storedKey(kindDo, key), value)
		})
		return err
	})
}

func (g *Guard) inspect(ctx context.Context, key string) (Status, []byte, error) {
	if err := checkKey("key", key); err != nil {
		return "", nil, err
	}
	value, err := g.get(ctx, g.storedKey(kindDo, key))
	if err != nil {
		return "", nil, err
	}
	if value == nil {
		return StatusAbsent, nil, nil
	}
	r, err := decodeWork(value)
	if err != nil {
		return "", nil, err
	}
	if r.tag == tagClaim {
		return StatusRunning, value, nil
	}
	return StatusDone, value, nil
}

package journal

import (
	"context"
	"time"
)

// Refresh writes the journal again if its last write is older than maxAge, which restarts its TTL.
// It leaves that to a write that is on its way.
func (j *Journal) Refresh(ctx context.Context, maxAge time.Duration) error {
	select {
	case j.turn <- struct{}{}:
		defer func() { <-j.turn }()
	default:
		return nil
	}
	if time.Since(j.writtenAt) < maxAge {
		return nil
	}
	return j.write(ctx)
}

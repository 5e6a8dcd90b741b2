package recent

import (
	"fmt"
	"testing"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/patch"
	"github.com/dedup/dedup/internal/record"
)

func TestValuesInPiecesCountAgainstTheLimit(t *testing.T) {
	const limit, size = 100_000, 10_000
	l := NewLog(limit)
	step := record.Step{Tag: record.Result, Name: "step", Result: make([]byte, size)}
	for i := range 100 {
		trip := Trip{Server: 1, Sent: time.Now(), Answered: time.Now()}
		l.WrotePieces(trip, fmt.Sprint(i), patch.Pieces{record.Journal{}.Head(), step.Encode()}, time.Hour, true)
	}
	if kept, want := len(l.Restoration(2, nil).list()), limit/size-1; kept != want {
		t.Errorf("the log has kept %d writes, and has room for %d", kept, want)
	}
}

// A task that counted as closed would be restored with no proof that nobody has finished it.
func TestATaskInPiecesIsOpenUntilItHasATTL(t *testing.T) {
	l := NewLog(100_000)
	for key, ttl := range map[string]time.Duration{"open": backend.Forever, "closed": time.Hour} {
		trip := Trip{Server: 1, Sent: time.Now(), Answered: time.Now()}
		l.WrotePieces(trip, key, patch.Pieces{openTask(1, 1).Head()}, ttl, true)
	}
	if keys := l.OpenTasks(1, time.Now().Add(time.Hour), 10); len(keys) != 1 || keys[0] != "open" {
		t.Errorf("the open tasks are %q", keys)
	}
}

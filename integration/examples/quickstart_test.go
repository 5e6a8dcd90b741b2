package examples_test

import (
	"strings"
	"testing"

	"github.com/dedup/dedup/integration/testserver"
)

func TestOnEveryBackendButSQLite(t *testing.T) {
	const want = `sign-up (lock)  50 requests: 1 ran, 49 refused
form (token)    50 requests: 1 ran, 49 refused
payment (Do)    50 requests: 1 ran, 49 got the first receipt
`
	quickstart := build(t, "quickstart")
	for name, start := range testserver.EveryURL {
		if name == "sqlite" {
			continue
		}
		t.Run(name, func(t *testing.T) {
			url := start(t)
			if name != "memory" && !strings.Contains(url, "?") { // a server that has just started may be slow on a busy machine
				url += "?timeout=1m"
			}
			for range 2 {
				if out, err := command(t, quickstart, "DEDUP_URL="+url).Output(); err != nil || string(out) != want {
					t.Errorf("got %v and\n%s", err, out)
				}
			}
		})
	}
}

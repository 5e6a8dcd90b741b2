package bench

import (
	"context"
	"os"
	"os/exec"
	"testing"

	"github.com/dedup/dedup/integration/testserver"
)

// cronScript is a job that is protected by hand. Its arguments are the server's URL and the key.
const cronScript = `[ "$(redis-cli -u "$1" set "$2" running nx px 60000)" = OK ] && /bin/true && redis-cli -u "$1" set "$2" done px 86400000`

// BenchmarkCommand runs a job that does nothing.
func BenchmarkCommand(b *testing.B) {
	binary, err := testserver.Build(b.TempDir(), "cmd/dedup")
	must(b, err)
	f := onRedis(b)
	f.mostCallers = 1
	url := "redis://" + f.server.Addr
	f.addProcess("a shell script with redis-cli", func(ctx context.Context, key string) error {
		return exec.CommandContext(ctx, "sh", "-c", cronScript, "job", url, key).Run()
	})
	f.addProcess("dedup run", func(ctx context.Context, key string) error {
		run := exec.CommandContext(ctx, binary, "run", "--key", key, "--retention", "24h", "--", "/bin/true")
		run.Env = append(os.Environ(), "DEDUP_URL="+url)
		return run.Run()
	})
	f.compare()
}

// addProcess reports no CPU time, since a reading misses the processes that have ended.
func (f *field) addProcess(name string, work call) {
	f.contenders = append(f.contenders, contender{name, func(callers int) figures {
		got := measure(f.b, callers, work)
		return figures{perSecond: got.perSecond, p99: got.p99}
	}})
}

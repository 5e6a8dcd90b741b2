package mysql

// checkWritable fails on a read-only server, by an overflow, and so ends a request before it has
// done anything. The server's own refusal is not enough, because it lets a privileged user write.
// A reader of Aurora has only innodb_read_only on. The settings are numbers on some servers and words on others.
const checkWritable = `SET @dedup_writable = ~0 +
	(CONCAT(@@GLOBAL.read_only) NOT IN ('0', 'OFF') OR CONCAT(@@GLOBAL.innodb_read_only) NOT IN ('0', 'OFF'))`

type setting struct{ name, value string }

// settings hold while a transaction runs. The server cannot scope them so, and
// therefore the session's own values are saved first and restored afterwards.
var settings = []setting{
	// By default one locked row would hold up a whole batch for 50 s. MySQL allows no less than this.
	{"innodb_lock_wait_timeout", "1"},
	// By default a client that froze between two statements would keep its rows locked for 8 hours.
	{"wait_timeout", "5"},
	// These two protect people at a prompt. They would cut a read short, and refuse the purge.
	{"sql_select_limit", "1000000"},
	{"sql_safe_updates", "0"},
	// Otherwise a COMMIT or ROLLBACK may begin another transaction, or close the connection.
	// The statements have clauses against that, but Vitess cannot parse those.
	{"completion_type", "'NO_CHAIN'"},
}

var (
	configureSession = checkWritable + "," + joinEach(settings, ",", func(s setting) string {
		return "@dedup_" + s.name + " = @@SESSION." + s.name + ", SESSION " + s.name + " = " + s.value
	})
	restoreSession = "SET " + joinEach(settings, ",", func(s setting) string { return "SESSION " + s.name + " = @dedup_" + s.name })

	// A stricter isolation also locks the gaps between rows, where other batches want to insert.
	opening = []string{configureSession, `SET TRANSACTION ISOLATION LEVEL READ COMMITTED`, `START TRANSACTION`}

	committing  = []string{`COMMIT`, restoreSession}
	rollingBack = []string{`ROLLBACK`, restoreSession}
)

// Package pgsafe has the SQL by which the store and the inbox keep their records safe from a PostgreSQL server's defaults.
package pgsafe

// RaiseCommit is an expression that has this transaction's commit wait for the disk, also where the server's
// commits do not. It gives the setting synchronous_commit as it is afterwards.
const RaiseCommit = `CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true)
	ELSE current_setting('synchronous_commit') END`

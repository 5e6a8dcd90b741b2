// Package pgsafe has the SQL by which the store and the inbox keep their records safe from a PostgreSQL server's defaults.
package pgsafe

// RaiseCommit is an expression that has this transaction's commit wait for the disk, also where the server's
// commits do not. It gives the setting synchronous_commit as it is afterwards.
const RaiseCommit = `CASE current_setting('synchronous_commit') WHEN 'off' THEN set_config('synchronous_commit', 'on', true)
	ELSE current_setting('synchronous_commit') END`

// APIRoles is a query for the roles under which Supabase's API serves visitors, where they exist.
// By default, Supabase grants them every table that is created in the schema "public".
const APIRoles = `SELECT rolname FROM pg_roles WHERE rolname IN ('anon', 'authenticated') AND rolname <> current_user`

// CloseToAPI returns PL/pgSQL that takes the rights of [APIRoles] to a list of tables and sequences, which were just created.
func CloseToAPI(relations string) string {
	return `DECLARE api_role name; BEGIN
		FOR api_role IN ` + APIRoles + ` LOOP
			EXECUTE format('REVOKE ALL ON ` + relations + ` FROM %I', api_role);
		END LOOP;
	END;`
}

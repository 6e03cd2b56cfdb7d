from portal.admin.navigation import MenuItem, MenuSection, register_menu_items

REGISTRIES_SECTION = MenuSection(20, "Registries")

register_menu_items(
    REGISTRIES_SECTION,
    MenuItem("Changes", "rate_review", "changes", badge="registry.views.changes.get_open_changes_badge"),
    MenuItem("Methods", "function", "admin:registry_method_changelist"),
    MenuItem("Baselines", "straighten", "admin:registry_baseline_changelist"),
    MenuItem("Labels", "label", "admin:registry_label_changelist"),
    MenuItem("Guards", "shield", "admin:registry_guard_changelist"),
    MenuItem("Descriptors", "category", "admin:registry_descriptor_changelist"),
    MenuItem("Revisions", "history", "revisions"),
)
